"""`audit`: would a reused cache change the model's answers on your own transcripts?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from kvsplice.audit.cases import MAX_TOKENS
from kvsplice.audit.policies import DEFAULT_POLICIES, read_policies
from kvsplice.audit.reading.case_file import DEFAULT_TURNS
from kvsplice.audit.reading.edits import EDITS
from kvsplice.audit.results import Gate
from kvsplice.audit.runner import Audit
from kvsplice.audit.summary import gated
from kvsplice.commands import options as shared
from kvsplice.commands.audit_server import audit_server
from kvsplice.commands.case_options import audit_settings, list_bad_cases, open_cases
from kvsplice.commands.failures import errors_exit_with_2
from kvsplice.commands.model_options import model_options, open_model
from kvsplice.commands.server_options import SERVER_OPTIONS, server_options
from kvsplice.render.terminal.audit import print_audit
from kvsplice.render.terminal.output import print_json, say, verbatim
from kvsplice.render.terminal.results import print_cost

_SIMULATION_OPTIONS = ("probes", "readout", "layout")
_PREDICTION_OPTIONS = ("policies", "moved_keys", "revision", "dtype", "device", "max_memory", "remote", "host")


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
    help="Exit 1 if a policy's share of harmful, unknown or undecided cases is over RATE, or if nothing was decided.",
)
@click.option(
    "--moved-keys", type=click.Choice(["rotate", "keep"]), default="rotate", help="keep: their old positions."
)
@click.option(
    "--max-tokens",
    type=click.IntRange(1, MAX_TOKENS),
    default=1024,
    show_default=True,
    help="Of each answer. One that reaches it cannot pass the gate.",
)
@click.option("--probes", is_flag=True, help="Also ask the study's four self-report probes.")
@click.option("--readout", type=click.Choice(["letters", "words"]), default="letters", help="Of those probes.")
@click.option(
    "--server",
    metavar="URL",
    help="Replay the cases on your own OpenAI-compatible server, warm against cold, into a new folder unless --out "
    "names one. With --model, also name the policy that predicts it.",
)
@server_options
@shared.encoding_option
@shared.layout_option
@model_options
@shared.output_options
def audit(file: Path, policies: tuple[str, ...], fail_over: float | None, server: str | None, **options: Any) -> None:
    """Simulate cache-reuse policies on your own transcripts, or replay them on your server.

    FILE is JSON or JSON Lines, in the format of OpenAI chat, OpenAI Responses, Anthropic Messages or ShareGPT.
    It holds a log of requests, or conversations or events (with --edit), or cases:
    {"id", "cached": [messages], "visible": [messages]}. Give `examples` to run the cases that ship with kvsplice.

    Exits with 1 for a failed gate, and 2 for any error.
    """
    if fail_over is not None and math.isnan(fail_over):
        raise click.BadParameter("it must be a number from 0 to 1.", param_hint="--fail-over")
    with errors_exit_with_2():
        if server is None:
            _refuse(SERVER_OPTIONS, "needs --server")
            gate = _simulate(file, read_policies(policies), fail_over, options)
        else:
            _refuse(_SIMULATION_OPTIONS, "is for a simulated audit, and cannot go with --server")
            _refuse(() if options["model"] else _PREDICTION_OPTIONS, "needs --model, when it goes with --server")
            gate = audit_server(file, server, policies if _was_given("policies") else None, fail_over, options)
    if gate and not gate.passed:
        raise SystemExit(1)


def _simulate(file: Path, policies: list[str], fail_over: float | None, options: dict[str, Any]) -> Gate | None:
    job = _vetted_audit(file, policies, options)
    if options["dry_run"]:
        (print_json if options["as_json"] else print_cost)(job.cost())
        return None
    summary = job.run() if fail_over is None else gated(job.run(), fail_over)
    if options["as_json"]:
        print_json(summary)
    else:
        print_audit(summary)
        say("To see one case:", "dim")
        verbatim(f"  kvsplice show {job.folder} --case ID", "dim")
    shared.exit_if_invalid([summary.checks])
    return summary.gate


def _vetted_audit(path: Path, policies: list[str], options: dict[str, Any]) -> Audit:
    file, handle = open_cases(path, options), open_model(options)
    readout = options["readout"] if options["probes"] else None
    job = Audit(handle, file, policies, audit_settings(options), options["out"] or handle.default_folder, readout)
    job.vet()
    list_bad_cases(file, skip=options["skip_bad"])
    return job


def _was_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


def _refuse(names: Sequence[str], reason: str) -> None:
    """An option that would go unused is a mistake, which silence would hide."""
    for option in click.get_current_context().command.params:
        if option.name in names and _was_given(option.name):
            raise click.UsageError(f"{option.opts[0]} {reason}.")
