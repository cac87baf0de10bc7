"""An audit's figures, from its stored rows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from kvsplice.analysis.checks import check_summary
from kvsplice.audit.policies import KEEP_ALL, RECOMPUTE, window_of
from kvsplice.audit.reading.case_file import BadCase
from kvsplice.audit.records import Records
from kvsplice.audit.results import AuditSummary, CaseResult, Gate, PolicyResult, ProbeResult
from kvsplice.audit.rows import AnswerRow, CaseRow, ProbeRow
from kvsplice.audit.scoring import is_risk
from kvsplice.stats.bootstrap import Clusters, Values, mean
from kvsplice.stats.estimate import Estimate
from kvsplice.stats.orders import mean_probability
from kvsplice.stats.rates import rate
from kvsplice.store.manifest import FORMAT_VERSION
from kvsplice.store.run import Run

CAVEAT = "This simulates each policy on your transcripts. It does not observe any server."
_CALLS_IGNORED = "This model's template leaves out the tool calls."


def stored_summary(run: Run) -> AuditSummary | None:
    """Of every case and policy in the folder, or None if it has no audit."""
    records = Records(run.path)
    names = [name for (name,) in records.cases]
    return summarise(run, records, names, records.policies) if records.answers else None


def summarise(
    run: Run, records: Records, names: Sequence[str], policies: Sequence[str], skipped: Sequence[BadCase] = ()
) -> AuditSummary:
    """Each policy is summarised over those of the named cases that were run under it."""
    answers = {name: of_case for name in names if (of_case := records.answers_of(name, policies))}
    cases = [_case_result(records.cases[(name,)], rows) for name, rows in answers.items()]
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
        skipped=list(skipped),
        switched_off=[policy for policy in results if policy in run.manifest.switched_off],
    )


def gated(summary: AuditSummary, limit: float) -> AuditSummary:
    """With the outcome of `--fail-over`."""
    risks = {policy: result.risk.value for policy, result in summary.policies.items()}
    over = [policy for policy, risk in risks.items() if risk is not None and risk > limit]
    tested, undecided = (sum(getattr(r, count) for r in summary.policies.values()) for count in ("tested", "undecided"))
    return replace(summary, gate=Gate.of(limit, over, tested, undecided))


def saved_tokens(case: CaseRow, row: AnswerRow) -> int:
    """How many fewer tokens the policy encodes than a prefix cache does."""
    if row.saved_tokens is not None:
        return row.saved_tokens
    if row.policy != KEEP_ALL or not row.stale:
        return row.stale_tokens
    prefix, cached = row.stale[0]
    by_a_prefix_cache, by_keep_all = len(case.visible_tokens) - prefix, row.tokens - cached
    return by_a_prefix_cache - by_keep_all


def _policy_result(records: Records, rows: list[AnswerRow], counted: list[AnswerRow]) -> PolicyResult:
    harms, conversations = Counter(row.harm for row in counted), _conversations(records, counted)
    pairs = [(row, records.answers[str(row.case), RECOMPUTE]) for row in counted]
    return PolicyResult(
        cases=len(rows),
        tested=sum(row.tested for row in rows),
        flips=over_cases(rate, (row.differs for row in counted), conversations),
        harmful=harms["harmful"],
        harmless=harms["harmless"],
        unknown=harms["unknown"],
        undecided=sum(row.undecided for row in counted),
        unread=sum(any(row.said and not row.said.readable for row in pair) for pair in pairs),
        risk=over_cases(rate, (is_risk(row.harm, row.undecided) for row in counted), conversations),
        cut=sum(any(row.truncated for row in pair) for pair in pairs),
        kl=over_cases(partial(mean, limits=(0, np.inf)), (row.kl for row in counted), conversations),
        correct=over_cases(rate, (row.correct for row in counted), conversations),
        choice_correct=over_cases(rate, (row.choice_correct for row in counted), conversations),
        saved_tokens=sum(saved_tokens(records.cases[(str(row.case),)], row) for row in rows),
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
        full_recompute_windows=sorted(size for size, row in windows.items() if not row.tested),
        notes=notes_of(case),
    )


def notes_of(case: CaseRow) -> list[str]:
    return [_CALLS_IGNORED, *case.notes] if case.tool_calls_ignored else case.notes


def _probe_rows(records: Records) -> dict[str, dict[str, dict[str, list[ProbeRow]]]]:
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


def _conversations(records: Records, rows: Sequence[AnswerRow | ProbeRow]) -> list[str]:
    return [records.cases[(str(row.case),)].conversation or str(row.case) for row in rows]


def over_cases(
    statistic: Callable[[Values, Clusters], Estimate],
    values: Iterable[float | None],
    conversations: Sequence[str | int],
) -> Estimate:
    """Without those whose value is None. The interval holds both by case and by conversation."""
    clusters = np.unique([str(name) for name in conversations], return_inverse=True)[1]
    return statistic(np.array(list(values), dtype=float), clusters).widest()
