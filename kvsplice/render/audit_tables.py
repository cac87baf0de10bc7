"""An audit's results as sentences and tables of text, which the terminal and the report show alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from kvsplice.audit.case_tokens import CaseLayout
from kvsplice.audit.policies import EXACT, RECOMPUTE, SWA_FULL, window_of
from kvsplice.audit.results import AuditSummary, CaseResult, PolicyResult
from kvsplice.audit.rows import AnswerRow
from kvsplice.render.formats import interval, number, with_interval
from kvsplice.render.tables import TextTable, text_table
from kvsplice.stats.estimate import Estimate

NOT_TESTED = "not tested"
LEGEND = (
    "A policy tests a case when it keeps a stale token. A flip is a greedy answer that differs from recompute's. "
    "Risk is the share of tested cases that are harmful, unknown or undecided. Its exact 95% interval counts each "
    "conversation as one cluster, so it takes several. "
    "Saved tokens are those beyond what a prefix cache saves."
)


def findings(summary: AuditSummary) -> list[str]:
    """The answer, in a few sentences."""
    tested = {policy: result for policy, result in summary.policies.items() if result.tested}
    if not tested:
        return [
            f"Not tested: no policy kept a stale token in the {counted_cases(summary.n)} run, so this shows no safety."
        ]
    sentences = []
    harmful = {policy: result.harmful for policy, result in tested.items()}
    unknown = {policy: result.unknown for policy, result in tested.items()}
    undecided = {policy: result.undecided for policy, result in tested.items()}
    for kind, counts in (("Harmful flips", harmful), ("Flips of unknown harm", unknown), ("Undecided", undecided)):
        if found := [f"{policy} ({count} of {tested[policy].tested})" for policy, count in counts.items() if count]:
            sentences.append(f"{kind} under {', '.join(found)}.")
    clean = [policy for policy, result in tested.items() if not result.risk.count]
    if not clean:
        return [*sentences, "Every policy that was tested had a harmful, unknown or undecided case."]
    best = max(clean, key=lambda policy: (tested[policy].saved_tokens, policy))
    result = tested[best]
    most = result.risk.exact_hi
    bound = (
        " of one conversation, which bounds no risk" if most is None else f", so its risk may still be up to {most:.0%}"
    )
    return [
        *sentences,
        f"Of the policies with no harmful, unknown or undecided case, {best} saves most: "
        f"{result.saved_tokens:,} tokens. It was tested on {counted_cases(result.tested)}{bound}.",
    ]


def cautions(summary: AuditSummary) -> list[str]:
    """What the figures leave out, or rest on."""
    sentences = []
    if untested := summary.n - summary.tested:
        sentences.append(f"Not tested, and in no rate: {untested} of {counted_cases(summary.n)}, with nothing stale.")
    if summary.cut:
        limit = f" {summary.settings.max_tokens}" if summary.settings else ""
        sentences.append(
            f"Answers were cut at --max-tokens{limit} in {summary.cut} of {counted_cases(summary.n)}. "
            "Those that agree so far are undecided: raise it, with another --out."
        )
    for policy, result in summary.policies.items():
        if result.cases < summary.n:
            sentences.append(f"{policy} was run on only {result.cases} of the {summary.n} cases.")
        if result.unread and policy != RECOMPUTE:
            sentences.append(
                f"Under {policy}, answers do not keep to the checkpoint's format in {counted_cases(result.unread)}, "
                "so a flip there is unknown."
            )
    if summary.switched_off:
        sentences.append(
            "This model has a sliding window, on which llama.cpp turns --cache-reuse off, so "
            f"{', '.join(summary.switched_off)} reuses only the prefix. For a server with --swa-full, use {SWA_FULL}:N."
        )
    if any(result.unknown for result in summary.policies.values()):
        sentences.append(
            "If an unknown answer is right, add it to its case's `expected` and rerun. Nothing is run again."
        )
    if summary.skipped:
        sentences.append(f"Skipped as bad: {counted_cases(len(summary.skipped))}.")
    notes = Counter(note for case in summary.cases for note in case.notes)
    return sentences + [f"{note} ({counted_cases(count)})" for note, count in notes.items()]


def harm_table(summary: AuditSummary) -> TextTable:
    """What each policy saves, beside the harm that it does."""
    header = ("policy", "tested", "tokens saved", "harmful", "harmless", "unknown", "undecided", "risk")
    rows = (_harm_row(policy, result) for policy, result in summary.policies.items() if policy != RECOMPUTE)
    return text_table(header, rows)


def detail_table(summary: AuditSummary) -> TextTable:
    rows = (
        (
            policy,
            _count(result.flips),
            with_interval(result.kl, "kl"),
            _count(result.correct),
            _count(result.choice_correct),
            f"{result.stale_share:.0%}",
        )
        for policy, result in summary.policies.items()
        if result.flips.n
    )
    return text_table(("policy", "flips", "mean KL", "has expected", "right choice", "stale"), rows)


def cases_table(cases: Iterable[CaseResult]) -> TextTable:
    rows = ((case.case, case.user_edits, case.template_edits or "", _window(case), _flips(case)) for case in cases)
    return text_table(("case", "edits", "template's", "window that restores", "flips"), rows)


def probe_table(summary: AuditSummary) -> TextTable:
    rows = (
        (
            result.probe,
            result.policy,
            result.log_odds.n,
            number(result.probability.value, "probability"),
            with_interval(result.log_odds),
            number(result.mass),
        )
        for result in summary.probes
    )
    return text_table(("self-report", "policy", "n", "p", "log-odds", "mass"), rows)


def answer_table(case: CaseLayout) -> TextTable:
    rows = (
        (row.policy, row.stale_tokens, number(row.kl, "kl"), _outcome(row), repr(row.text) + " [cut]" * row.truncated)
        for row in case.answers
    )
    return text_table(("policy", "stale", "KL", "flip", "answer"), rows)


def _harm_row(policy: str, result: PolicyResult) -> tuple[object, ...]:
    tested = f"{result.tested}/{result.cases}"
    if not result.tested:
        return policy, tested, 0, "", "", "", "", "exact" if policy in EXACT else NOT_TESTED
    risk = risk_text(result.risk)
    return policy, tested, result.saved_tokens, result.harmful, result.harmless, result.unknown, result.undecided, risk


def _window(case: CaseResult) -> str:
    if not case.tested_by:
        return ""
    if case.smallest_window is not None:
        return f"{case.smallest_window}{' (a larger one flips)' if case.larger_window_flips else ''}"
    if case.full_recompute_windows:
        return f"none ({case.full_recompute_windows[0]} is a full recompute)"
    return "none tried does" if any(window_of(policy) is not None for policy in case.tested_by) else ""


def _flips(case: CaseResult) -> str:
    if not case.tested_by:
        return NOT_TESTED
    harmless = [policy for policy in case.flipped_by if policy not in (*case.harmed_by, *case.unknown_by)]
    kinds = (
        ("harmful", case.harmed_by),
        ("unknown", case.unknown_by),
        ("undecided", case.undecided_by),
        ("harmless", harmless),
    )
    return "; ".join(f"{kind}: {', '.join(policies)}" for kind, policies in kinds if policies) or "none"


def _outcome(row: AnswerRow) -> str:
    if row.policy in EXACT:
        return "reference" if row.policy == RECOMPUTE else "exact"
    return (row.harm or ("undecided" if row.undecided else "none")) if row.tested else NOT_TESTED


def _count(estimate: Estimate) -> str:
    return f"{estimate.count}/{estimate.n}" if estimate.n else ""


def risk_text(risk: Estimate) -> str:
    """With its exact interval, where it has one."""
    return f"{number(risk.value)} {interval(risk, kind='exact_')}".strip()


def counted_cases(count: int) -> str:
    return "1 case" if count == 1 else f"{count:,} cases"
