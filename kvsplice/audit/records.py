"""An audit's files in a run folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from kvsplice.audit.cases import Case
from kvsplice.audit.policies import RECOMPUTE
from kvsplice.audit.rows import AnswerRow, CaseRow, ProbeRow, Row
from kvsplice.interventions.errors import KvspliceError
from kvsplice.store.files import append_lines, as_lines, replace_file
from kvsplice.store.run import read_lines

CASES, ANSWERS, PROBES = "audit_cases.jsonl", "audit.jsonl", "audit_probes.jsonl"


class Records:
    """Each file's rows, by the fields that name one. Without `stored`, additions stay in memory.

    Answers are judged from their text as they are read, so every folder is scored by the same rules.
    """

    def __init__(self, folder: Path, *, stored: bool = False) -> None:
        self._folder, self._stored = folder, stored
        self.cases: dict[tuple[str], CaseRow] = {}
        self.answers: dict[tuple[str, str], AnswerRow] = {}
        """By case and policy."""
        self.probes: dict[tuple[str, str, str, int | None], ProbeRow] = {}
        """By case, policy, probe and order."""
        for case in read_lines(folder / CASES, CaseRow.model_validate):
            self.cases[(str(case.case),)] = case
        self._hold_answers(list(read_lines(folder / ANSWERS, AnswerRow.model_validate)))
        self._hold_probes(list(read_lines(folder / PROBES, ProbeRow.model_validate)))

    @property
    def policies(self) -> list[str]:
        """In the order in which they were first run."""
        return list(dict.fromkeys(policy for _, policy in self.answers))

    def require_answers(self) -> None:
        if not self.answers:
            raise KvspliceError(f"{self._folder} holds no audit's answers: {ANSWERS} is missing or empty.")

    def case(self, name: str | int) -> CaseRow | None:
        return self.cases.get((str(name),))

    def answers_of(self, name: str | int, policies: Sequence[str]) -> dict[str, AnswerRow]:
        """By policy, of those that the case has."""
        return {policy: row for policy in policies if (row := self.answers.get((str(name), policy)))}

    def add_case(self, case: CaseRow) -> None:
        self._append(CASES, [case])
        self.cases[(str(case.case),)] = case

    def take_expected(self, cases: Sequence[Case]) -> None:
        """Give the stored cases their present `expected`, and judge their answers again."""
        changed = {
            (str(case.id),): stored.model_copy(update={"expected": case.expected, "digest": case.digest})
            for case in cases
            if (stored := self.case(case.id)) and stored.expected != case.expected
        }
        if changed:
            self.cases |= changed
            replace_file(self._folder / CASES, as_lines(self.cases.values()))
            replace_file(self._folder / ANSWERS, as_lines(self._hold_answers(list(self.answers.values()))))

    def add_answers(self, rows: list[AnswerRow]) -> None:
        self._append(ANSWERS, self._hold_answers(rows))

    def add_probes(self, rows: list[ProbeRow]) -> None:
        self._append(PROBES, rows)
        self._hold_probes(rows)

    def _hold_answers(self, rows: list[AnswerRow]) -> list[AnswerRow]:
        """Returns them as judged."""
        self.answers.update(((str(row.case), row.policy), row) for row in rows)
        judged = [self._judged(row) for row in rows]
        self.answers.update(((str(row.case), row.policy), row) for row in judged)
        return judged

    def _judged(self, row: AnswerRow) -> AnswerRow:
        case, reference = self.case(row.case), self.answers.get((str(row.case), RECOMPUTE))
        if not case:
            raise KvspliceError(f"{self._folder / CASES} is missing, or lacks the case {row.case!r} of {ANSWERS}.")
        if not reference:
            raise KvspliceError(f"{self._folder / ANSWERS} lacks the {RECOMPUTE} row of the case {row.case!r}.")
        return row.judged(case, reference)

    def _hold_probes(self, rows: list[ProbeRow]) -> None:
        self.probes.update(((str(row.case), row.policy, row.probe, row.order), row) for row in rows)

    def _append(self, name: str, rows: Sequence[Row]) -> None:
        if rows and self._stored:
            append_lines(self._folder / name, rows)
