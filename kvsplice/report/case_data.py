"""An audit's cases, in the form that the page's scripts read."""

from __future__ import annotations

from dataclasses import dataclass

from kvsplice.audit.case_diff import DiffPart, case_diff
from kvsplice.audit.case_tokens import default_policy, stretches_of
from kvsplice.audit.document import outcome_name
from kvsplice.audit.rows import AnswerRow, AuditRows, CaseRow
from kvsplice.audit.summary import notes_of
from kvsplice.report.contents import Contents
from kvsplice.report.markup import address


@dataclass(frozen=True)
class CaseAnswer:
    policy: str
    outcome: str
    stale_tokens: int
    kl: float
    text: str
    cut: bool
    correct: bool | None
    idle: str | None
    given: int
    """The text that the policy answers from, as an index into the case's `texts`."""
    stretches: list[tuple[int, bool]]
    """That text in parts: each one's length in code points, and whether it is stale."""


@dataclass(frozen=True)
class CasePage:
    name: str
    address: str
    """The last part of its address."""
    expected: list[str]
    notes: list[str]
    diff: list[DiffPart]
    policy: str
    """The one that is shown until the reader picks another."""
    texts: list[str]
    """Most policies answer from the same text, which is stored once."""
    answers: list[CaseAnswer]


def case_data(contents: Contents) -> list[CasePage]:
    if contents.audit is None:
        return []
    records, policies = AuditRows(contents.run), list(contents.audit.policies)
    names = (str(result.case) for result in contents.audit.cases)
    return [_page(records.cases[name], records.answers_of(name, policies)) for name in names]


def _page(case: CaseRow, rows: dict[str, AnswerRow]) -> CasePage:
    texts: dict[str, int] = {}
    answers = []
    for row in rows.values():
        stretches = stretches_of(case, row)
        given = texts.setdefault("".join(stretch.text for stretch in stretches), len(texts))
        lengths = [(len(stretch.text), stretch.stale) for stretch in stretches]
        figures = (row.stale_tokens, row.kl, row.text, row.truncated, row.correct, row.idle)
        answers.append(CaseAnswer(row.policy, outcome_name(row), *figures, given, lengths))
    name, diff = str(case.case), case_diff(case)
    return CasePage(name, address(name), case.expected, notes_of(case), diff, default_policy(rows), [*texts], answers)
