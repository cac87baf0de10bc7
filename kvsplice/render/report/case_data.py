"""An audit's cases, in the form that the page's scripts read."""

from __future__ import annotations

from dataclasses import dataclass

from kvsplice.audit.case_tokens import CaseLayout, DiffPart, Stretch, lay_out_cases
from kvsplice.audit.policies import EXACT, RECOMPUTE
from kvsplice.audit.rows import AnswerRow
from kvsplice.render.report.addresses import address
from kvsplice.render.report.contents import Contents


@dataclass(frozen=True)
class CaseAnswer:
    policy: str
    outcome: str
    stale_tokens: int
    kl: float
    text: str
    cut: bool
    correct: bool | None


@dataclass(frozen=True)
class Case:
    name: str
    address: str
    """The last part of its address."""
    expected: list[str]
    notes: list[str]
    diff: list[DiffPart]
    policy: str
    stretches: list[Stretch]
    """The text that `policy` answers from, with what it keeps stale."""
    answers: list[CaseAnswer]


def case_data(contents: Contents) -> list[Case]:
    layouts = lay_out_cases(contents.run, contents.audit) if contents.audit else []
    return [
        Case(
            name=case.case,
            address=address(case.case),
            expected=case.expected,
            notes=case.notes,
            diff=case.diff or _edits_alone(case),
            policy=case.policy,
            stretches=case.stretches,
            answers=[
                CaseAnswer(row.policy, _outcome(row), row.stale_tokens, row.kl, row.text, row.truncated, row.correct)
                for row in case.answers
            ],
        )
        for case in layouts
    ]


def _edits_alone(case: CaseLayout) -> list[DiffPart]:
    """For a folder that stores each edit, but not the cached text round it."""
    parts = []
    for edit in case.differences:
        parts += [DiffPart("unchanged", "… "), DiffPart("removed", edit.cached), DiffPart("added", edit.visible)]
        parts.append(DiffPart("unchanged", " …\n"))
    return [part for part in parts if part.text]


def _outcome(row: AnswerRow) -> str:
    if row.policy in EXACT:
        return "reference" if row.policy == RECOMPUTE else "exact"
    if not row.tested:
        return "not tested"
    return f"{row.harm} flip" if row.harm else "undecided" if row.undecided else "no flip"
