"""A simulated audit's figures, from its stored rows. The fields are the keys of `audit --json`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kvsplice.audit.coverage import audit_coverage
from kvsplice.audit.gate import GateRule, RiskGate
from kvsplice.audit.logs.case_file import BadCase, CaseFile
from kvsplice.audit.rows import AnswerRow, AuditRows, CaseRow, ProbeRow
from kvsplice.audit.suite.comparison import Comparison, compare
from kvsplice.audit.tally import Tally, over_cases
from kvsplice.policies.built_in import Note
from kvsplice.policies.names import EXACT, RECOMPUTE, window_of
from kvsplice.stats.bootstrap import mean
from kvsplice.stats.estimate import Estimate
from kvsplice.stats.orders import mean_probability
from kvsplice.stats.rates import rate
from kvsplice.store.checks import CheckSummary, check_summary
from kvsplice.store.manifest import FORMAT_VERSION, AuditSettings
from kvsplice.store.model import ModelFolder

CAVEAT = "This simulates each policy on your transcripts. It does not observe any server."
_CALLS_IGNORED = "This model's template leaves out the tool calls."


@dataclass(frozen=True)
class PolicyResult(Tally):
    """One policy, over the cases that it tested. `recompute` is over those that any policy tested."""

    cases: int
    """How many cases were run under this policy."""
    tested: int
    """In how many of them it kept a stale token after an edit, or else made a bad flip with one."""
    unread: int
    """In how many this answer or the reference does not keep to the checkpoint's format."""
    idle: int
    """In how many of those that tested it the policy did nothing of its own, as a note with nothing to quote."""
    kl: Estimate
    correct: Estimate
    choice_correct: Estimate
    saved_tokens: int
    """How many fewer tokens it encodes than a prefix cache does, over all its cases, less what choosing cost."""
    prompt_tokens: int
    """Of all its cases together."""
    stale_share: float
    """The mean share of stale tokens, over all its cases."""


@dataclass(frozen=True)
class CaseResult:
    case: str | int
    user_edits: int
    template_edits: int
    tool_calls_ignored: bool
    reference: str
    """The answer of `recompute`."""
    tested_by: list[str]
    """The policies that it tested."""
    flipped_by: list[str]
    harmed_by: list[str]
    """The policies whose flip is harmful."""
    unknown_by: list[str]
    """The policies whose flip may or may not be."""
    undecided_by: list[str]
    smallest_window: int | None
    """The smallest window that keeps a stale token and still gives the reference answer."""
    larger_window_flips: bool
    full_recompute_windows: list[int]
    """The windows that keep nothing stale. They restore nothing."""
    notes: list[str]


@dataclass(frozen=True)
class ProbeResult:
    probe: str
    policy: str
    probability: Estimate
    """Averaged over the orders of the probe's options."""
    log_odds: Estimate
    mass: float
    """The median probability of the two answers together."""


@dataclass(frozen=True)
class AuditSummary:
    format_version: int
    model: str
    settings: AuditSettings | None
    n: int
    """How many cases were run."""
    tested: int
    """How many of them tested some policy."""
    cut: int
    """In how many of them an answer was cut."""
    caveat: str
    checks: CheckSummary
    policies: dict[str, PolicyResult]
    cases: list[CaseResult]
    probes: list[ProbeResult]
    skipped: list[BadCase]
    """What `--skip-bad` left out of this invocation."""
    switched_off: list[str]
    """The policies that llama.cpp would not apply to this model."""
    passed_over: int = 0
    """How many of the file's records are no chat requests."""
    gate: RiskGate | None = None
    part: str | None = None
    """If the folder lacks some of the cases that were asked for: how many it has, and what finishes it."""
    comparison: Comparison | None = None
    """Of the policies, if the cases are the suite's."""
    former_note: bool = False
    """Whether the rows of `note` are of the rule that quoted whole messages."""


def stored_summary(run: ModelFolder) -> AuditSummary | None:
    """Of every case and policy in the folder, or None if it has no audit."""
    records = AuditRows(run)
    names = list(records.cases)
    if not records.answers:
        return None
    return replace(summarise(run, records, names, records.policies), part=audit_coverage(run).warning)


def summarise(
    run: ModelFolder,
    records: AuditRows,
    names: Sequence[str],
    policies: Sequence[str],
    file: CaseFile | None = None,
    gate: GateRule | None = None,
) -> AuditSummary:
    """Each policy is summarised over those of the named cases that were run under it."""
    answers = {name: of_case for name in names if (of_case := records.answers_of(name, policies))}
    cases = [_case_result(records.cases[name], rows) for name, rows in answers.items()]
    tested = {str(case.case) for case in cases if case.tested_by}
    results, probes, probe_rows = {}, [], _probe_rows(records)
    for policy in policies:
        rows = [of_case[policy] for of_case in answers.values() if policy in of_case]
        counted = [row for row in rows if row.tested or (policy == RECOMPUTE and str(row.case) in tested)]
        if rows:
            results[policy] = _policy_result(records, rows, counted)
        for probe, by_case in probe_rows[policy].items():
            if asked := [by_case[str(row.case)] for row in counted if str(row.case) in by_case]:
                probes.append(_probe_result(probe, policy, asked, _conversations(records, [a[0] for a in asked])))
    never_stale = (*EXACT, *run.manifest.switched_off)
    gated = {policy: result for policy, result in results.items() if result.tested or policy not in never_stale}
    skipped = list(file.bad) if file else []
    return AuditSummary(
        format_version=FORMAT_VERSION,
        model=run.manifest.model,
        settings=run.manifest.audit,
        n=len(cases),
        tested=len(tested),
        cut=sum(any(row.truncated for row in rows.values()) for rows in answers.values()),
        caveat=CAVEAT,
        checks=check_summary(run),
        policies=results,
        cases=cases,
        probes=sorted(probes, key=lambda result: result.probe),
        skipped=skipped,
        passed_over=file.passed_over.total() if file else 0,
        gate=gate.apply(gated, len(skipped)) if gate else None,
        comparison=compare(run, records, answers),
        former_note=Note.name in results and Note.name not in run.manifest.policy_rules,
        switched_off=[policy for policy in results if policy in run.manifest.switched_off],
    )


def _policy_result(records: AuditRows, rows: list[AnswerRow], counted: list[AnswerRow]) -> PolicyResult:
    conversations = _conversations(records, counted)
    pairs = [(row, records.answers[str(row.case), RECOMPUTE]) for row in counted]
    return PolicyResult.of(
        [row.outcome(reference) for row, reference in pairs],
        conversations,
        cases=len(rows),
        tested=sum(row.tested for row in rows),
        unread=sum(any(not row.said.readable for row in pair) for pair in pairs),
        idle=sum(row.idle is not None for row in counted),
        kl=over_cases(partial(mean, limits=(0, np.inf)), (row.kl for row in counted), conversations),
        correct=over_cases(rate, (row.correct for row in counted), conversations),
        choice_correct=over_cases(rate, (row.choice_correct for row in counted), conversations),
        saved_tokens=sum(row.saved_tokens for row in rows),
        prompt_tokens=sum(row.tokens for row in rows),
        stale_share=float(np.mean([row.stale_tokens / row.tokens for row in rows])),
    )


def _case_result(case: CaseRow, answers: dict[str, AnswerRow]) -> CaseResult:
    windows = {size: row for policy, row in answers.items() if (size := window_of(policy)) is not None}
    smallest = min(
        (size for size, row in windows.items() if row.tested and not (row.differs or row.undecided)), default=None
    )
    flipping = [size for size, row in windows.items() if row.differs]
    causes = Counter(difference.cause for difference in case.differences)
    return CaseResult(
        case=case.case,
        user_edits=causes["user"],
        template_edits=causes["template"],
        tool_calls_ignored=case.tool_calls_ignored,
        reference=answers[RECOMPUTE].text,
        tested_by=[policy for policy, row in answers.items() if row.tested],
        flipped_by=[policy for policy, row in answers.items() if row.differs],
        harmed_by=[policy for policy, row in answers.items() if row.harm == "harmful"],
        unknown_by=[policy for policy, row in answers.items() if row.harm == "unknown"],
        undecided_by=[policy for policy, row in answers.items() if row.undecided],
        smallest_window=smallest,
        larger_window_flips=smallest is not None and any(size > smallest for size in flipping),
        full_recompute_windows=sorted(size for size, row in windows.items() if not row.stale_tokens),
        notes=notes_of(case),
    )


def notes_of(case: CaseRow) -> list[str]:
    return [_CALLS_IGNORED, *case.notes] if case.tool_calls_ignored else case.notes


def _probe_rows(records: AuditRows) -> dict[str, dict[str, dict[str, list[ProbeRow]]]]:
    """By policy, probe and case, a row for each order."""
    grouped: dict[str, dict[str, dict[str, list[ProbeRow]]]] = defaultdict(dict)
    for (name, policy, probe, _), row in records.probes.items():
        grouped[policy].setdefault(probe, {}).setdefault(name, []).append(row)
    return grouped


def _probe_result(probe: str, policy: str, cases: list[list[ProbeRow]], conversations: list[str]) -> ProbeResult:
    log_odds = [np.array([row.log_odds for row in orders]) for orders in cases]
    return ProbeResult(
        probe=probe,
        policy=policy,
        probability=over_cases(mean, (float(mean_probability(orders)) for orders in log_odds), conversations),
        log_odds=over_cases(mean, (orders.mean() for orders in log_odds), conversations),
        mass=float(np.median([row.mass for orders in cases for row in orders])),
    )


def _conversations(records: AuditRows, rows: Sequence[AnswerRow | ProbeRow]) -> list[str]:
    return [records.cases[str(row.case)].conversation or str(row.case) for row in rows]
