"""`audit`: would a reused cache change the model's answers on your own transcripts?"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import click

from kvsplice.audit.cases import EXAMPLES
from kvsplice.audit.policies import DEFAULT_POLICIES, read_policies
from kvsplice.audit.reading.case_file import DEFAULT_TURNS, CaseFile, read_cases
from kvsplice.audit.reading.edits import EDITS
from kvsplice.audit.runner import Audit
from kvsplice.audit.summary import gated
from kvsplice.commands import options as shared
from kvsplice.commands.model_options import model_options, open_model
from kvsplice.interventions.errors import KvspliceError
from kvsplice.render.terminal.audit import print_audit, say_wrapped
from kvsplice.render.terminal.output import print_json, say
from kvsplice.render.terminal.results import print_cost
from kvsplice.store.manifest import AuditSettings


@click.command()
@click.argument("file", type=shared.PATH)
@click.option(
    "--policy",
    "policies",
    multiple=True,
    default=DEFAULT_POLICIES,
    show_default=True,
    help="May be repeated. Servers use prefix, llama.cpp:N or chunks:K.",
)
@click.option("--edit", type=click.Choice(list(EDITS)), help="Make cases from whole conversations by this edit.")
@click.option(
    "--turns",
    type=click.IntRange(1),
    default=DEFAULT_TURNS,
    show_default=True,
    help="With --edit: how many of each conversation's last turns become cases.",
)
@click.option("--skip-bad", is_flag=True, help="List the bad cases, and go on without them.")
@click.option(
    "--fail-over",
    type=click.FloatRange(0, 1),
    metavar="RATE",
    help="Exit 1 if a policy's share of harmful or unknown flips is over RATE, or if nothing was tested.",
)
@click.option(
    "--moved-keys", type=click.Choice(["rotate", "keep"]), default="rotate", help="keep: their old positions."
)
@click.option("--max-tokens", type=click.IntRange(1, 4096), default=32, show_default=True, help="Of each answer.")
@click.option("--probes", is_flag=True, help="Also ask the study's four self-report probes.")
@click.option("--readout", type=click.Choice(["letters", "words"]), default="letters", help="Of those probes.")
@shared.encoding_option
@shared.layout_option
@model_options
@shared.output_options
def audit(file: Path, policies: tuple[str, ...], fail_over: float | None, **options: Any) -> None:
    """Simulate cache-reuse policies on your own transcripts.

    FILE is JSON or JSON Lines, in the format of OpenAI chat, OpenAI Responses, Anthropic Messages or ShareGPT.
    It holds a log of requests, or whole conversations (with --edit), or cases:
    {"id", "cached": [messages], "visible": [messages]}. Give `examples` to run the cases that ship with kvsplice.
    """
    if fail_over is not None and math.isnan(fail_over):
        raise click.BadParameter("it must be a number from 0 to 1.", param_hint="--fail-over")
    job = _vetted_audit(file, read_policies(policies), options)
    if options["dry_run"]:
        return (print_json if options["as_json"] else print_cost)(job.cost())
    summary = job.run() if fail_over is None else gated(job.run(), fail_over)
    if options["as_json"]:
        print_json(summary)
    else:
        print_audit(summary)
        say(f"To see one case:\n  kvsplice show {job.folder} --case ID", "dim")
    shared.exit_if_invalid([summary.checks])
    if summary.gate and not summary.gate.passed:
        raise SystemExit(1)


def _vetted_audit(path: Path, policies: list[str], options: dict[str, Any]) -> Audit:
    path = EXAMPLES if str(path) == "examples" and not path.is_file() else path
    file = read_cases(path, options["encoding"], options["edit"], options["turns"])
    if not file.cases:
        _list_bad_cases(file, skip=False)
    handle = open_model(options)
    settings = AuditSettings(**{name: options[name] for name in AuditSettings.model_fields})
    readout = options["readout"] if options["probes"] else None
    job = Audit(handle, file, policies, settings, options["out"] or handle.default_folder, readout)
    job.vet()
    _list_bad_cases(file, skip=options["skip_bad"])
    return job


def _list_bad_cases(file: CaseFile, *, skip: bool) -> None:
    """Stops the command, unless they are to be skipped and a good case is left."""
    goes_on = skip and bool(file.cases)
    advice = " --skip-bad goes on with the rest." if file.cases else ""
    if len(file.bad) == 1 and not goes_on:
        raise KvspliceError(f"{file.path}, line {file.bad[0].line}: {file.bad[0].cause}.{advice}")
    for bad in file.bad:
        say_wrapped(f"{'Skipped line' if goes_on else 'Line'} {bad.line}: {bad.cause}.", "yellow", err=True)
    if file.bad and not goes_on:
        raise KvspliceError(f"{file.path} has {len(file.bad):,} bad cases, listed above.{advice}")
