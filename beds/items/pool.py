"""The pool: the questions that items are made from."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from kvsplice.beds.items.item import Item
from kvsplice.interventions.models.chat import Surroundings, Turn
from pydantic import TypeAdapter

# Stored pools are known by a hash of these columns, so any others enter it only where they are filled.
_ALWAYS_STORED = ("question", "topic", "answer", "paraphrase", "improbable_reply")


@dataclass(frozen=True, order=True)
class Question:
    """One row of a pool. docs/items.md describes the columns."""

    question: str
    topic: str = ""
    answer: str = ""
    paraphrase: str = ""
    improbable_reply: str = ""
    edited_question: str = ""
    edited_answer: str = ""
    donor_question: str = ""
    donor_answer: str = ""
    reply: str = ""
    system: str = ""
    before: tuple[Turn, ...] = ()
    after: tuple[Turn, ...] = ()
    others: dict[str, Any] = field(default_factory=dict, compare=False)
    """The user's own columns. Only a cell in Python reads them, and its own hash covers them."""

    @classmethod
    def from_stored(cls, row: dict[str, Any]) -> Question:
        others = {name: value for name, value in row.items() if name not in COLUMNS}
        return _QUESTION.validate_python({**row, "others": others})

    @property
    def around(self) -> Surroundings:
        return Surroundings(self.system, self.before, self.after)

    def as_stored(self) -> dict[str, object]:
        own = {name: value for name, value in asdict(self).items() if name in COLUMNS}
        return {name: value for name, value in own.items() if value or name in _ALWAYS_STORED} | self.others


COLUMNS = tuple(column.name for column in fields(Question) if column.compare)
_QUESTION = TypeAdapter(Question)


@dataclass(frozen=True)
class Pool:
    questions: tuple[Question, ...]
    duplicates: int = 0
    """How many repeated rows were dropped."""
    remarks: tuple[str, ...] = ()
    """What the file held that is not used, for its owner to know."""
    system: str = ""
    """The system prompt that was given to the rows that had none."""
    differing_duplicate: str = ""
    """Where the first dropped row stands whose own columns are not those of the row that it repeats."""

    @cached_property
    def hash(self) -> str:
        """Of the content, so that neither the file's format nor its order matters."""
        rows = []
        for question in sorted(self.questions):
            stored = replace(question, others={}).as_stored()
            always = [stored.pop(name) for name in _ALWAYS_STORED]
            rows.append([*always, sorted(stored.items())] if stored else always)
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()

    @cached_property
    def own_column_names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.questions for name in row.others))

    def columns_of(self, item: Item) -> dict[str, Any]:
        """The topic of the item's row, and the columns that the user added to the pool."""
        given = self._by_questions.get((item.question, item.edited_question, item.donor_question, item.around))
        # A row that the pool does not pair gets its partners from a triad.
        rows = given or self._by_questions.get((item.question, "", "", item.around), [])
        row = min(rows, key=lambda row: (row.reply.strip() != item.reply.strip(), bool(row.reply)), default=None)
        return ({"topic": row.topic} if row.topic else {}) | row.others if row else {}

    @cached_property
    def _by_questions(self) -> dict[tuple[str, str, str, Surroundings], list[Question]]:
        rows = defaultdict(list)
        for row in self.questions:
            rows[row.question, row.edited_question, row.donor_question, row.around].append(row)
        return rows

    def with_system(self, system: str) -> Pool:
        questions = tuple(replace(row, system=row.system or system) for row in self.questions)
        return replace(self, questions=questions, system=system)
