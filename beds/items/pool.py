"""The pool: the questions that items are made from."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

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
    """The user's own columns. They change no measurement, so they are in no hash."""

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

    @cached_property
    def hash(self) -> str:
        """Of the content, so that neither the file's format nor its order matters."""
        rows = []
        for question in sorted(self.questions):
            stored = replace(question, others={}).as_stored()
            always = [stored.pop(name) for name in _ALWAYS_STORED]
            rows.append([*always, sorted(stored.items())] if stored else always)
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()

    def with_system(self, system: str) -> Pool:
        questions = tuple(replace(row, system=row.system or system) for row in self.questions)
        return replace(self, questions=questions, system=system)
