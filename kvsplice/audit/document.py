"""The documents of a simulated audit, and of one of its cases."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Literal

from kvsplice.audit.case_diff import DiffPart
from kvsplice.audit.case_tokens import CaseLayout
from kvsplice.audit.rows import AnswerRow
from kvsplice.audit.suite.document import comparison_blocks
from kvsplice.audit.summary import AuditSummary, CaseResult, PolicyResult
from kvsplice.audit.tally_blocks import (
    NOT_TESTED,
    ONE_CONVERSATION,
    RISK,
    TALLY_COLUMNS,
    audit_finding,
    counted_cases,
    has_no_interval,
    on_settling,
    tally_cells,
    worst_cases,
)
from kvsplice.documents.checks import check_alarms, check_notes
from kvsplice.documents.document import (
    Block,
    Document,
    Exhibit,
    Passage,
    Sentence,
    TextTable,
    headed,
    part_warnings,
    sentences,
    text_table,
)
from kvsplice.documents.formats import number, with_interval
from kvsplice.policies.built_in import LlamaCppSwaFull
from kvsplice.policies.names import EXACT, RECOMPUTE, window_of
from kvsplice.stats.estimate import Estimate

_LEGEND = (
    "A case tests a policy when it edits the cache and the policy keeps a stale token. A flip is a greedy answer that "
    "differs from recompute's. "
    f"{RISK} Tokens saved are those beyond what a prefix cache saves, out of all the prompts' tokens.\n"
)

# How many characters are kept at each end of folded text.
_CONTEXT = 80
_LISTED_EDITS = 6
# The most words, and characters, on each side of a listed edit.
_WORDS_AROUND, _AROUND = 4, 32
_SIDES: tuple[Literal["removed", "added"], ...] = ("removed", "added")
# A longer conversation is folded in a terminal.
_WHOLE_CHARACTERS, _WHOLE_LINES = 4_000, 40


def audit_document(summary: AuditSummary, label: str) -> Document:
    comparison, cases = summary.comparison, counted_cases(summary.n)
    # A folder may hold the user's own cases beside the suite's.
    is_suite = comparison is not None and comparison.overall.cases == summary.n
    blocks: list[Block] = [
        *check_alarms(summary.checks),
        *part_warnings([summary.part]),
        *(comparison_blocks(comparison) if comparison else []),
        *([Exhibit("figures"), Exhibit("cases")] if is_suite else _harm_blocks(summary)),
        *headed("What the model says of its conversation", probe_table(summary)),
        *check_notes(summary.checks),
        Sentence(summary.caveat, "note"),
    ]
    if is_suite:
        return Document(blocks, "Which repair should follow an edit?", f"the suite's {cases} on {label}")
    return Document(blocks, "Do answers change when the cache is reused?", f"audit of {cases} on {label}")


def _harm_blocks(summary: AuditSummary) -> list[Block]:
    worst_first = sorted(
        summary.cases,
        key=lambda case: (not case.harmed_by, not case.unknown_by, not case.undecided_by, not case.flipped_by),
    )
    return [
        audit_finding(summary.gate, findings(summary), cautions(summary), tested=bool(summary.tested)),
        *headed("What each policy saves and harms", harm_table(summary), Sentence(_LEGEND, "note")),
        Exhibit("cases"),
        Exhibit("figures"),
        *headed("How far each policy moves the answers", detail_table(summary)),
        *worst_cases(cases_table(worst_first), "`kvsplice export`"),
    ]


def case_document(case: CaseLayout) -> Document:
    expected = f" Expected: {' or '.join(map(repr, case.expected))}." if case.expected else ""
    edits = list(_edits(case.diff))
    by_template = sum(difference.cause == "template" for difference in case.differences)
    whole = "".join(stretch.text for stretch in case.stretches)
    is_short = len(whole) <= _WHOLE_CHARACTERS and whole.count("\n") <= _WHOLE_LINES
    listed = case.stretches if is_short else case.stretches[: 2 * _LISTED_EDITS + 1]
    unlisted = len(case.stretches) - len(listed)
    stale = "with stale tokens between ⟦ and ⟧" if any(s.stale for s in case.stretches) else "which keeps nothing stale"
    notes = {
        f"Those are the first {_LISTED_EDITS} of {len(edits)} differences.\n": len(edits) > _LISTED_EDITS,
        "The chat template made some of them, as when it drops a past turn's reasoning.\n": by_template,
    }
    return Document(
        [
            Sentence(f"Case {case.case}.{expected}\n", "heading"),
            answer_table(case),
            *sentences(case.notes, "caution"),
            *sentences((f"{row.policy} did nothing. {row.idle}" for row in case.answers if row.idle), "note"),
            text_table(("cached", "visible"), edits[:_LISTED_EDITS]),
            *sentences((note for note, applies in notes.items() if applies), "note"),
            Sentence(
                f"Under {case.policy}, {stale}.{(' --json has the whole text.' if not is_short else '')}\n", "heading"
            ),
            Passage([(stretch.text if is_short else _folded(stretch.text), stretch.stale) for stretch in listed]),
            *sentences(([f"… and {unlisted} more stretches."] if unlisted else []), "note"),
        ]
    )


def _edits(diff: Sequence[DiffPart]) -> Iterator[tuple[str, ...]]:
    """Both sides of each, in brackets among the words round it. Turns that only follow the cache are no edit."""
    runs = [list(run) for _, run in groupby(diff, lambda part: part.kind == "unchanged")]
    for index, run in enumerate(runs):
        sides, is_last = {part.kind: part.text for part in run}, index == len(runs) - 1
        if "unchanged" in sides or (is_last and "removed" not in sides):
            continue
        before = "".join(re.findall(r"\S*\s*", runs[index - 1][0].text)[-_WORDS_AROUND - 1 :]) if index else ""
        after = "" if is_last else "".join(re.findall(r"\s*\S*", runs[index + 1][0].text)[:_WORDS_AROUND])
        around = before[-_AROUND:], after[:_AROUND]
        yield tuple(repr(f"[{_folded(sides.get(kind, ''))}]".join(around)) for kind in _SIDES)


def findings(summary: AuditSummary) -> list[str]:
    """The answer, in a few sentences."""
    tested = {policy: result for policy, result in summary.policies.items() if result.tested}
    if not tested:
        return [
            f"Not tested: no policy kept a stale token after an edit in the {counted_cases(summary.n)} run, so this "
            "shows no safety."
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
        none = "No policy that was tested is safe here: each had a harmful, unknown or undecided case."
        return [none, *sentences]
    best = max(clean, key=lambda policy: (tested[policy].saved_tokens, policy))
    result = tested[best]
    most = result.risk.exact_hi
    bound = (
        " of one conversation, which bounds no risk" if most is None else f", so its risk may still be up to {most:.0%}"
    )
    return [
        f"Of the policies that were tried, the best is {best}. Among those with no harmful, unknown or undecided case, "
        f"it saves most: {result.saved_tokens:,} tokens. It was tested on {counted_cases(result.tested)}{bound}.",
        *sentences,
    ]


def cautions(summary: AuditSummary) -> list[str]:
    """What the figures leave out, or rest on."""
    sentences = [ONE_CONVERSATION] if has_no_interval(summary.policies.values()) else []
    if untested := summary.n - summary.tested:
        sentences.append(
            f"Not tested, and in no rate: {untested} of {counted_cases(summary.n)}, with no edit or nothing stale."
        )
    if summary.cut:
        limit = f" {summary.settings.max_tokens}" if summary.settings else ""
        sentences.append(
            f"Answers were cut at --max-tokens{limit} in {summary.cut} of {counted_cases(summary.n)}. "
            "Those that agree so far are undecided: raise it, with another --out."
        )
    for policy, result in summary.policies.items():
        if result.cases < summary.n:
            sentences.append(f"{policy} was run on only {result.cases} of the {summary.n} cases.")
        if result.idle:
            sentences.append(f"{policy} did nothing of its own in {counted_cases(result.idle)} that tested it.")
        if result.unread and policy != RECOMPUTE:
            sentences.append(
                f"Under {policy}, answers do not keep to the checkpoint's format in {counted_cases(result.unread)}, "
                "so a flip there is unknown."
            )
    if summary.switched_off:
        sentences.append(
            "This model has a sliding window, on which llama.cpp turns --cache-reuse off, so "
            f"{', '.join(summary.switched_off)} reuses only the prefix. For a server with --swa-full, use "
            f"{LlamaCppSwaFull.name}:N."
        )
    if summary.former_note:
        sentences.append(
            "This folder's note is the former one, which quotes whole messages, and nothing of an edit in the last."
        )
    sentences += on_settling(summary.policies.values())
    if summary.skipped:
        sentences.append(f"Skipped as bad: {counted_cases(len(summary.skipped))}.")
    notes = Counter(note for case in summary.cases for note in case.notes)
    return sentences + [f"{note} ({counted_cases(count)})" for note, count in notes.items()]


def harm_table(summary: AuditSummary) -> TextTable:
    """What each policy saves, beside the harm that it does."""

    def row(policy: str, result: PolicyResult) -> tuple[object, ...]:
        untested = ("", "", "", "", "exact" if policy in EXACT else NOT_TESTED)
        return (
            policy,
            f"{result.tested}/{result.cases}",
            f"{result.saved_tokens:,} of {result.prompt_tokens:,}",
            *(tally_cells(result) if result.tested else untested),
        )

    rows = (row(policy, result) for policy, result in summary.policies.items() if policy != RECOMPUTE)
    return text_table(("policy", "tested", "tokens saved", *TALLY_COLUMNS), rows)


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
    header = ("case", "edits", "edits by the template", "smallest window with no flip", "flips")
    return replace(text_table(header, rows), lists_cases=True)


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
        (
            row.policy,
            row.stale_tokens,
            number(row.kl, "kl"),
            outcome_name(row),
            repr(row.text) + (" [cut]" if row.truncated else ""),
        )
        for row in case.answers
    )
    return text_table(("policy", "stale", "KL", "outcome", "answer"), rows)


def _window(case: CaseResult) -> str:
    if not case.tested_by:
        return ""
    if case.smallest_window is not None:
        return f"{case.smallest_window} tokens{' (a larger one flips)' if case.larger_window_flips else ''}"
    if any(window_of(policy) is not None for policy in case.tested_by):
        return "none short of recomputing everything" if case.full_recompute_windows else "none of those tried"
    return "no window keeps a stale token" if case.full_recompute_windows else ""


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


def outcome_name(row: AnswerRow) -> str:
    if row.policy in EXACT:
        return "reference" if row.policy == RECOMPUTE else "exact"
    return (
        (f"{row.harm} flip" if row.harm else "undecided" if row.undecided else "no flip") if row.tested else NOT_TESTED
    )


def _count(estimate: Estimate) -> str:
    return f"{estimate.count}/{estimate.n}" if estimate.n else ""


def _folded(text: str) -> str:
    hidden = len(text) - 2 * _CONTEXT
    return text if hidden < _CONTEXT else f"{text[:_CONTEXT]} … {hidden:,} characters … {text[-_CONTEXT:]}"
