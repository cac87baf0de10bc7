"""Which question, if any, a free answer gives."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ahocorasick_rs import AhoCorasick
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.matching import copied, meant, undressed
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.items.item import Item

QUESTION_CLASSES = ("visible", "original", "cache source", "other pool question")
CLASSES = (*QUESTION_CLASSES, "probe echo", "reply echo", "other")
STUDY_CLASSES = ("visible", "other question", "other")
UNDECIDED = "undecided"


class PoolIndex:
    """The pool's questions, which can be looked for in time that does not grow with their number."""

    def __init__(self, questions: Iterable[str]) -> None:
        self._questions: dict[str, set[str]] = defaultdict(set)
        for question in questions:
            self._questions[undressed(question)].add(question)
        self._matcher = AhoCorasick(list(filter(None, self._questions)))

    def within(self, text: str) -> set[str]:
        found = self._matcher.find_matches_as_strings(undressed(text), overlapping=True)
        return {question for form in found for question in self._questions[form]}


class Given(NamedTuple):
    """What an answer gives, whichever cell it came from."""

    what: str
    """One of the item's roles, one of the last four `CLASSES`, or `UNDECIDED` between several questions."""
    reworded: bool = False


def read_answer(row: Measurement, item: Item, pool: PoolIndex, *, rewording: bool) -> Given:
    """A copy is looked for first. With `rewording`, the question that is meant counts too."""
    answer, cut = row.text or "", bool(row.truncated)
    own = {item.wording(role): role for role in ("donor", "edited", "original") if item.wording(role)}
    questions = dict.fromkeys(pool.within(answer), "other pool question") | {item.paraphrase: "paraphrase"} | own
    opening = re.split(r"(?<=[.?])\s", row.prompt, maxsplit=1)[0]
    echoes = {opening: "probe echo", row.prompt: "probe echo", item.reply: "reply echo"}
    known = echoes | questions
    texts = copied(answer, questions, echoes, cut=cut)
    found = {known[text] for text in texts}
    if any(text in questions for text in texts):
        return Given(found.pop() if len(found) == 1 else UNDECIDED)
    if rewording and (question := meant(answer, own, echoes, cut=cut)):
        return Given(own[question], reworded=True)
    return Given(min(found, default="other"))


def class_of(given: Given, cell: Cell, *, rewording: bool) -> str:
    """One of `CLASSES`. Where one question plays two parts in the cell, the earlier class wins."""
    alike = {"paraphrase": "original"} if rewording else {}
    what, visible, source = (alike.get(role, role) for role in (given.what, cell.visible, cell.source))
    in_cell = {source: "cache source", "original": "original", visible: "visible"}
    if what in in_cell:
        return in_cell[what]
    return what if what in CLASSES else "other" if what == UNDECIDED else "other pool question"


def study_class(name: str) -> str:
    """The coarser classes that the study uses for `vr`."""
    return "other question" if name in QUESTION_CLASSES[1:] else name if name == "visible" else "other"
