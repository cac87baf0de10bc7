"""A stored audit case, laid out to show its edit and which tokens a policy keeps stale."""

from __future__ import annotations

from dataclasses import dataclass

from kvsplice.audit.case_diff import DiffPart, case_diff
from kvsplice.audit.rows import AnswerRow, AuditRows, CaseRow, Difference
from kvsplice.audit.summary import notes_of
from kvsplice.interventions.errors import KvspliceError
from kvsplice.policies.names import KEEP_ALL, KEEP_DOWNSTREAM


@dataclass(frozen=True)
class Stretch:
    text: str
    stale: bool


@dataclass(frozen=True)
class CaseLayout:
    case: str
    policy: str
    stretches: list[Stretch]
    """The text of the state that `policy` answers from."""
    differences: list[Difference]
    """The tokens that differ, which may be parts of words."""
    diff: list[DiffPart]
    """The whole way from the cached text to the visible one, in whole words."""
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


def _layout(case: CaseRow, answers: dict[str, AnswerRow], policy: str | None) -> CaseLayout:
    policy = policy or default_policy(answers)
    return CaseLayout(
        case=str(case.case),
        policy=policy,
        stretches=stretches_of(case, answers[policy]),
        differences=case.differences,
        diff=case_diff(case),
        expected=case.expected,
        notes=notes_of(case),
        answers=list(answers.values()),
    )


def default_policy(answers: dict[str, AnswerRow]) -> str:
    """One that keeps something stale, if any does."""
    return max(
        answers, key=lambda name: (answers[name].tested, name == KEEP_DOWNSTREAM, answers[name].stale_tokens, name)
    )


def stretches_of(case: CaseRow, row: AnswerRow) -> list[Stretch]:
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
