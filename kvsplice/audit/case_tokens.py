"""A stored audit case, laid out to show its edit and which tokens a policy keeps stale."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from kvsplice.audit.rows import AnswerRow, AuditRows, CaseRow, Difference
from kvsplice.audit.summary import AuditSummary, notes_of
from kvsplice.interventions.errors import KvspliceError
from kvsplice.store.run import Run
from kvsplice.transcripts.policies import KEEP_ALL, KEEP_DOWNSTREAM


@dataclass(frozen=True)
class Stretch:
    text: str
    stale: bool


@dataclass(frozen=True)
class DiffPart:
    kind: Literal["unchanged", "removed", "added"]
    text: str


@dataclass(frozen=True)
class CaseLayout:
    case: str
    policy: str
    stretches: list[Stretch]
    """The text of the state that `policy` answers from."""
    differences: list[Difference]
    diff: list[DiffPart]
    """The whole way from the cached text to the visible one. It is empty in a folder that stores no cached text."""
    expected: list[str]
    notes: list[str]
    answers: list[AnswerRow]
    """Under every policy."""


def lay_out_case(records: AuditRows, case: str, policy: str | None) -> CaseLayout:
    records.require_answers()
    described, answers = records.cases.get(case), records.answers_of(case, records.policies)
    if not described or not answers:
        known = ", ".join(list(dict.fromkeys(name for name, _ in records.answers))[:3])
        raise KvspliceError(f"This folder has no audit case {case!r}. Its cases: {known} …")
    if policy and policy not in answers:
        raise KvspliceError(f"This case has no policy {policy!r}. It has: {', '.join(answers)}.")
    return _layout(described, answers, policy)


def lay_out_cases(run: Run, summary: AuditSummary) -> list[CaseLayout]:
    records, policies = AuditRows(run), list(summary.policies)
    return [
        _layout(records.cases[str(result.case)], records.answers_of(result.case, policies), None)
        for result in summary.cases
    ]


def _layout(case: CaseRow, answers: dict[str, AnswerRow], policy: str | None) -> CaseLayout:
    policy = policy or _default_policy(answers)
    return CaseLayout(
        case=str(case.case),
        policy=policy,
        stretches=_stretches(case, answers[policy]),
        differences=case.differences,
        diff=_diff(case),
        expected=case.expected,
        notes=notes_of(case),
        answers=list(answers.values()),
    )


def _default_policy(answers: dict[str, AnswerRow]) -> str:
    if KEEP_DOWNSTREAM in answers:
        return KEEP_DOWNSTREAM
    return max(answers, key=lambda policy: (answers[policy].stale_tokens, policy))


def _stretches(case: CaseRow, row: AnswerRow) -> list[Stretch]:
    if row.texts:
        return [Stretch(text, stale=index == 1) for index, text in enumerate(row.texts) if text]
    tokens = case.keep_all_tokens if row.policy == KEEP_ALL else case.visible_tokens
    if row.ending:
        tokens = [*tokens[: row.stale[-1][1]], row.ending]
    stretches, position = [], 0
    for start, end in [*row.stale, (len(tokens), len(tokens))]:
        stretches.append(Stretch("".join(tokens[position:start]), stale=False))
        stretches.append(Stretch("".join(tokens[start:end]), stale=True))
        position = end
    return [stretch for stretch in stretches if stretch.text]


def _diff(case: CaseRow) -> list[DiffPart]:
    cached, visible = case.cached_tokens, case.visible_tokens
    if cached is None or case.unchanged is None:
        return []
    parts, in_cached, in_visible = [], 0, 0
    for cached_start, visible_start, length in [*case.unchanged, (len(cached), len(visible), 0)]:
        parts.append(DiffPart("removed", "".join(cached[in_cached:cached_start])))
        parts.append(DiffPart("added", "".join(visible[in_visible:visible_start])))
        in_cached, in_visible = cached_start + length, visible_start + length
        parts.append(DiffPart("unchanged", "".join(visible[visible_start:in_visible])))
    return [part for part in parts if part.text]
