"""`audit`: would a reused cache change the model's answers on your own transcripts?"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from kvsplice.audit.cases import EXAMPLES, read_cases
from kvsplice.audit.policies import DEFAULT_POLICIES, read_policies
from kvsplice.audit.runner import Audit
from kvsplice.commands import options as shared
from kvsplice.commands.model_options import model_options, open_model
from kvsplice.render.terminal.audit import print_audit
from kvsplice.render.terminal.output import print_json, say
from kvsplice.render.terminal.results import print_cost
from kvsplice.store.manifest import AuditSettings


@click.command()
@click.argument("file", type=shared.PATH)
@click.option(
    "--policy", "policies", multiple=True, default=DEFAULT_POLICIES, show_default=True, help="May be repeated."
)
@click.option(
    "--moved-keys", type=click.Choice(["rotate", "keep"]), default="rotate", help="keep: their old positions."
)
@click.option("--max-tokens", type=click.IntRange(1, 4096), default=32, show_default=True, help="Of each answer.")
@click.option("--probes", is_flag=True, help="Also ask the study's four self-report probes.")
@click.option("--readout", type=click.Choice(["letters", "words"]), default="letters", help="Of those probes.")
@shared.layout_option
@model_options
@shared.output_options
def audit(file: Path, policies: tuple[str, ...], probes: bool, readout: str, **options: Any) -> None:
    """Simulate cache-reuse policies on your own transcripts.

    FILE is JSONL with a case a line: {"id", "cached": [messages], "visible": [messages]}.
    Give `examples` to run the cases that ship with kvsplice.
    """
    as_json, chosen = options["as_json"], read_policies(policies)
    cases = read_cases(EXAMPLES if str(file) == "examples" and not file.is_file() else file)
    handle = open_model(options)
    settings = AuditSettings(**{name: options[name] for name in AuditSettings.model_fields})
    job = Audit(handle, cases, chosen, settings, options["out"] or handle.default_folder, readout if probes else None)
    job.vet()
    if options["dry_run"]:
        return (print_json if as_json else print_cost)(job.cost())
    summary = job.run()
    if as_json:
        print_json(summary)
    else:
        print_audit(summary)
        say(f"Stored in {job.folder}. To see one case: kvsplice show {job.folder} --case ID", "dim")
    shared.exit_if_invalid([summary["checks"]])
