"""An audit's cases, in the form that the page's scripts read."""

from __future__ import annotations

from dataclasses import dataclass

from kvsplice.audit.case_tokens import CaseLayout, DiffPart, Stretch, lay_out_cases
from kvsplice.views.audits import outcome_name
from kvsplice.views.report.contents import Contents
from kvsplice.views.report.markup import address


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
class CasePage:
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


def case_data(contents: Contents) -> list[CasePage]:
    layouts = lay_out_cases(contents.run, contents.audit) if contents.audit else []
    return [
        CasePage(
            name=case.case,
            address=address(case.case),
            expected=case.expected,
            notes=case.notes,
            diff=case.diff or _edits_alone(case),
            policy=case.policy,
            stretches=case.stretches,
            answers=[
                CaseAnswer(
                    row.policy, outcome_name(row), row.stale_tokens, row.kl, row.text, row.truncated, row.correct
                )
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
