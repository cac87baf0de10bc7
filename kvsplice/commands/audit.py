"""`audit`: would a reused cache change the answers on your own transcripts, in a simulation or on your server?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

import click

from kvsplice.audit.cases import EXAMPLES
from kvsplice.audit.document import audit_document
from kvsplice.audit.gate import MIN_TESTED, GateRule, RiskGate
from kvsplice.audit.judge import Judge
from kvsplice.audit.live.document import replay_cost, replay_document
from kvsplice.audit.live.prediction import Predictor
from kvsplice.audit.live.task import Replayer
from kvsplice.audit.logs.case_file import DEFAULT_TURNS, CaseFile, read_cases
from kvsplice.audit.logs.document import what_was_read
from kvsplice.audit.logs.edits import EDITS
from kvsplice.audit.suite.cases import SUITE, suite_cases
from kvsplice.audit.suite.defaults import SUITE_TOKENS, suite_policies
from kvsplice.audit.task import ANSWER_TOKENS, Audit
from kvsplice.commands import options as shared
from kvsplice.commands.failures import errors_exit_with_2
from kvsplice.commands.options import (
    OutputOptions,
    ServerOptions,
    grouped,
    model_options,
    new_folder,
    open_model,
    resumable,
    say_where,
    server_options,
)
from kvsplice.conversation.messages import MAX_TOKENS
from kvsplice.documents.terminal import print_blocks, print_document, print_json, say, verbatim
from kvsplice.interventions.errors import KvspliceError
from kvsplice.policies.names import DEFAULT_POLICIES, policies_for, read_policies
from kvsplice.runner.handle import ModelOptions
from kvsplice.runner.model_task import default_folder
from kvsplice.store.manifest import AuditSettings

_SIMULATION_OPTIONS = ("probes", "readout", "layout", "shard")
_PREDICTION_OPTIONS = ("policies", "moved_keys", "revision", "dtype", "device", "max_memory", "remote", "host")
_NOT_FOR_THE_SUITE = ("server", "edit", "turns", "encoding", "fail_over", "judge")
_NOT_IN_A_SHARD = "cannot go with --shard. Merge the shards, and give it with that folder as --out"


@dataclass(frozen=True)
class CaseOptions:
    """Where the cases come from."""

    file: Path
    encoding: str
    edit: str | None
    turns: int
    skip_bad: bool

    def names(self, built_in: str) -> bool:
        """A file of the user's own comes before the built-in cases of its name."""
        return str(self.file) == built_in and not self.file.is_file()


@dataclass(frozen=True)
class AuditOptions:
    """What is asked of each case, and how its answers are judged."""

    policies: tuple[str, ...]
    moved_keys: str
    max_tokens: int
    probes: bool
    readout: str
    judge: str | None
    fail_over: float | None
    min_tested: int
    allow_stale: bool

    @property
    def named_policies(self) -> tuple[str, ...] | None:
        """None unless the user named some."""
        return self.policies if shared.was_given("policies") else None

    @property
    def gate(self) -> GateRule | None:
        return None if self.fail_over is None else GateRule(self.fail_over, self.min_tested, self.allow_stale)

    def open_judge(self) -> Judge | None:
        return None if self.judge is None else Judge.load(self.judge)

    def settings(self, layout: str) -> AuditSettings:
        return AuditSettings(layout=layout, moved_keys=self.moved_keys, max_tokens=self.max_tokens)


@click.command()
@click.argument("file", type=shared.PATH)
@click.option(
    "--policy",
    "policies",
    multiple=True,
    default=DEFAULT_POLICIES,
    show_default=True,
    help="A name, or FILE.py:CLASS for your own. May be repeated. The default ones are what servers run, and "
    "keep-recurrent is only for a hybrid.",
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
    help="Exit 1 if a policy's share of harmful, unknown or undecided cases is over RATE, or if too few were tested.",
)
@click.option(
    "--min-tested",
    type=click.IntRange(1),
    default=MIN_TESTED,
    show_default=True,
    help="With --fail-over: how many edits must test each policy that could be stale.",
)
@click.option(
    "--allow-stale",
    is_flag=True,
    help="With --server and --fail-over: pass a cache that is found stale, if its answers are within RATE.",
)
@click.option(
    "--judge",
    metavar="FILE.py:FUNCTION",
    help="Your function(case, answer, reference), which says whether a changed answer is safe: True, False or None.",
)
@click.option(
    "--moved-keys", type=click.Choice(["rotate", "keep"]), default="rotate", help="keep: their old positions."
)
@click.option(
    "--max-tokens",
    type=click.IntRange(1, MAX_TOKENS),
    default=ANSWER_TOKENS,
    show_default=True,
    help="Of each answer, or 6 for the suite. One that reaches it cannot pass the gate.",
)
@click.option("--probes", is_flag=True, help="Also ask the study's four self-report probes.")
@click.option("--readout", type=click.Choice(["letters", "words"]), default="letters", help="Of those probes.")
@click.option(
    "--server",
    metavar="URL",
    help="Replay the edits on your own OpenAI-compatible server, against a cache that is right by construction, "
    "into a new folder unless --out names one. With --model, also name the policy that predicts it.",
)
@click.option(
    "--reset-command",
    metavar="CMD",
    help="With --server: your shell command that empties its cache, for a cold answer.",
)
@server_options
@shared.encoding_option
@shared.layout_option
@model_options
@shared.output_options
@grouped(cases=CaseOptions, asked=AuditOptions, connection=ServerOptions, model=ModelOptions, output=OutputOptions)
def audit(
    server: str | None,
    cases: CaseOptions,
    asked: AuditOptions,
    connection: ServerOptions,
    model: ModelOptions,
    output: OutputOptions,
) -> None:
    """Simulate cache-reuse policies on your own transcripts, or replay them on your server.

    FILE is JSON or JSON Lines. It holds a log of requests, a HAR capture, or a trace from OpenTelemetry, Langfuse or
    LangSmith. Or it holds whole conversations or events (with --edit), or cases:
    {"id", "cached": [messages], "visible": [messages]}. Give `examples` for a sample of such cases, or `suite` to
    compare the published repairs on built-in cases with known answers.

    Exits with 1 for a failed gate, and 2 for any error.
    """
    if asked.fail_over is not None and math.isnan(asked.fail_over):
        raise click.BadParameter("it must be a number from 0 to 1.", param_hint="--fail-over")
    with errors_exit_with_2():
        if not asked.gate:
            _refuse(("min_tested", "allow_stale"), "needs --fail-over")
        if cases.names(SUITE):
            _refuse(_NOT_FOR_THE_SUITE, "is for your own cases, and cannot go with the suite")
            asked = asked if shared.was_given("max_tokens") else replace(asked, max_tokens=SUITE_TOKENS)
        if server is None:
            _refuse([*(field.name for field in fields(ServerOptions)), "allow_stale"], "needs --server")
            if output.shard:
                _refuse(("fail_over", "judge"), _NOT_IN_A_SHARD)
            gate = _simulate(cases, asked, model, output)
        else:
            _refuse(_SIMULATION_OPTIONS, "is for a simulated audit, and cannot go with --server")
            if not model.model:
                _refuse(_PREDICTION_OPTIONS, "needs --model, when it goes with --server")
            gate = _replay(server, connection, cases, asked, model, output)
    if gate and not gate.passed:
        raise SystemExit(1)


def _simulate(cases: CaseOptions, asked: AuditOptions, model: ModelOptions, output: OutputOptions) -> RiskGate | None:
    named = asked.named_policies and read_policies(asked.named_policies)
    judge, file, handle = asked.open_judge(), open_cases(cases), open_model(model, output)
    is_suite = cases.names(SUITE)
    folder = output.out or default_folder(handle, output.shard, f"-{SUITE}" if is_suite else "")
    policies = (suite_policies if is_suite else policies_for)(handle.checkpoint.architecture, named)
    readout = asked.readout if asked.probes else None
    task = Audit(handle, file, policies, asked.settings(model.layout), folder, readout, asked.gate, output.shard, judge)
    task.vet()
    list_bad_cases(file, skip=cases.skip_bad)
    if shared.ends_early(task, output):
        return None
    summary = task.run()
    if output.as_json:
        print_json(summary)
    else:
        print_document(audit_document(summary, summary.model))
        say("To see one case:", "dim")
        verbatim(f"  kvsplice show {folder} --case ID", "dim")
    shared.exit_if_invalid([summary.checks])
    return summary.gate


def _replay(
    url: str,
    connection: ServerOptions,
    cases: CaseOptions,
    asked: AuditOptions,
    model: ModelOptions,
    output: OutputOptions,
) -> RiskGate | None:
    """All that can be refused is refused before the first request."""
    folder, as_json, skip = output.out or new_folder("audit"), output.as_json, cases.skip_bad
    with resumable(folder), connection.open(url) as server:
        file = open_cases(cases)
        task = Replayer(server, file, folder, asked.max_tokens, skip, asked.gate, asked.open_judge())
        if model.model:
            handle = open_model(model, output)
            task.predictor = Predictor(handle, file, asked.named_policies, asked.settings(model.layout), folder)
            task.predictor.vet()
        list_bad_cases(file, skip=skip)
        cost, listed = task.cost(), set(file.bad)
        print_blocks(replay_cost(cost, server.url), err=as_json)
        if output.dry_run:
            if as_json:
                print_json(cost)
            return None
        say_where(folder, sending=bool(cost.cases) or not cost.stored_cases, err=as_json)
        result = task.run()
    list_bad_cases(replace(file, bad=[bad for bad in file.bad if bad not in listed]), skip=skip)
    print_json(result) if as_json else print_document(replay_document(result))
    if result.explanation and result.explanation.checks.failed:
        raise SystemExit(2)
    return result.gate


def _refuse(names: Sequence[str], reason: str) -> None:
    """An option that would go unused is a mistake, which silence would hide."""
    for option in click.get_current_context().command.params:
        if option.name in names and shared.was_given(option.name):
            raise click.UsageError(f"{option.opts[0]} {reason}.")


def open_cases(cases: CaseOptions) -> CaseFile:
    """Stops the command if no case is good."""
    if cases.names(SUITE):
        return suite_cases()
    path = EXAMPLES if cases.names("examples") else cases.file
    file = read_cases(path, cases.encoding, cases.edit, cases.turns)
    say(what_was_read(file), err=True)
    if not file.cases:
        list_bad_cases(file, skip=False)
    return file


def list_bad_cases(file: CaseFile, *, skip: bool) -> None:
    """Stops the command, unless they are to be skipped and a good case is left."""
    goes_on = skip and bool(file.cases)
    advice = " --skip-bad goes on with the rest." if file.cases else ""
    if len(file.bad) == 1 and not goes_on:
        raise KvspliceError(f"{file.path}, line {file.bad[0].line}: {file.bad[0].cause}.{advice}")
    for bad in file.bad:
        say(f"{'Skipped line' if goes_on else 'Line'} {bad.line}: {bad.cause}.", "yellow", err=True)
    if file.bad and not goes_on:
        raise KvspliceError(f"{file.path} has {len(file.bad):,} bad cases, listed above.{advice}")
