"""The pool: the questions that items are made from."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property

from kvsplice.interventions.models.chat import Surroundings, Turn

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

    @property
    def around(self) -> Surroundings:
        return Surroundings(self.system, self.before, self.after)

    def as_stored(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if value or name in _ALWAYS_STORED}


COLUMNS = tuple(column.name for column in fields(Question))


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
            stored = question.as_stored()
            always = [stored.pop(name) for name in _ALWAYS_STORED]
            rows.append([*always, sorted(stored.items())] if stored else always)
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()

    def with_system(self, system: str) -> Pool:
        questions = tuple(replace(row, system=row.system or system) for row in self.questions)
        return replace(self, questions=questions, system=system)
