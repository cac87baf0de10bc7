"""Which question, if any, a free-text answer gives."""

from __future__ import annotations

from collections.abc import Iterable

from ahocorasick_rs import AhoCorasick
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.text import find_phrase, normalise
from rapidfuzz.fuzz import ratio

QUESTION_CLASSES = ("visible", "original", "cache source", "other pool question")
CLASSES = (*QUESTION_CLASSES, "probe echo", "reply echo", "other")
STUDY_CLASSES = ("visible", "other question", "other")
FUZZY_SIMILARITY = 80


class PoolIndex:
    """The pool's normalised questions, which can be looked for in time that does not grow with their number."""

    def __init__(self, questions: Iterable[str]) -> None:
        self.questions = frozenset(filter(None, map(normalise, questions)))
        self._matcher = AhoCorasick(list(self.questions))

    def within(self, text: str) -> list[str]:
        return self._matcher.find_matches_as_strings(text, overlapping=True)


def classify(row: Measurement, item: Item, cell: Cell, pool: PoolIndex) -> str:
    """One of `CLASSES`.

    An exact match comes first, then containment. An answer that contains several of the item's
    questions counts for the one that it gives first.
    """
    text = normalise(row.text or "")
    if not text:
        return "other"
    questions = _questions(item, cell)
    echoes = {normalise(item.reply): "reply echo", normalise(row.prompt): "probe echo"}
    known = {**echoes, **questions}
    if text in questions or (text in echoes and text not in pool.questions):
        return known[text]
    if text in pool.questions:
        return "other pool question"
    # A copy that the token cap cut short counts, if it can be the start of one thing only.
    cut_short = [name for whole, name in known.items() if whole.startswith(text.rstrip("\ufffd"))]
    if row.truncated and len(cut_short) == 1:
        return cut_short[0]
    asked = normalise(row.prompt.partition("?")[0].partition(".")[0])
    found = [
        (position, -len(question), questions.get(question, "other pool question"))
        for question in {*questions, *pool.within(text)}
        if (position := find_phrase(question, text)) is not None
    ]
    if found:
        return min(found)[2]
    if find_phrase(asked, text) is not None:
        return "probe echo"
    return "reply echo" if find_phrase(normalise(item.reply), text) is not None else "other"


def nearest_question(row: Measurement, item: Item, cell: Cell) -> str | None:
    """The class of the item's question that the answer most resembles, if it is close enough."""
    text = normalise(row.text or "")
    similarity, name = max((ratio(text, question), name) for question, name in _questions(item, cell).items())
    return name if similarity >= FUZZY_SIMILARITY else None


def study_class(name: str) -> str:
    """The coarser classes that the study uses for `vr`."""
    return "other question" if name in QUESTION_CLASSES[1:] else name if name == "visible" else "other"


def _questions(item: Item, cell: Cell) -> dict[str, str]:
    """Where one question plays two parts, the later entry wins."""
    return {
        normalise(cell.source_question(item)): "cache source",
        normalise(item.question): "original",
        normalise(item.wording(cell.visible)): "visible",
    }
