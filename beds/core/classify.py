"""Which question, if any, a free answer copies or means. Texts that differ are never taken for each other."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from ahocorasick_rs import AhoCorasick
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.items.item import Item

QUESTION_CLASSES = ("visible", "original", "cache source", "other pool question")
CLASSES = (*QUESTION_CLASSES, "probe echo", "reply echo", "other")
STUDY_CLASSES = ("visible", "other question", "other")
UNDECIDED = "undecided"

_QUOTES = re.compile(r"[\"'`‘’‚“”„«»「」『』]|^\s*>+ ", re.MULTILINE)
# Markdown's marks hug the edge of a word. Inside one, or between spaces, they are the text's own, as in 2**3.
_EMPHASIS = re.compile(r"(?<![\w)\]*~])[*_~]+(?=[^\s*_~])|(?<=[^\s*_~])[*_~]+(?![\w(\[*~])")
_STOPS = ".?!。？！؟"
_SENTENCE_END = re.compile(rf"\W*\Z|\s?[{_STOPS})](?!\d)")
_WORD = re.compile(r"\d+(?:[.,:]\d+)*|[\u3040-\u9fff]|[^\W\d\u3040-\u9fff]+|[-+*/^=<>%&|#]+")
_FUNCTION_WORDS = frozenset(
    re.findall(
        r"\w+", "a an the what which that it its s is are was were be do does did has have had of in on at by and"
    )
)
Spelling = Callable[[str], str]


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


class Quotation(NamedTuple):
    """A known text inside an answer.

    `text` stands in an answer from `start` to `end`, as both are spelt for the comparison.
    """

    start: int
    end: int
    text: str


@lru_cache(4096)
def undressed(text: str) -> str:
    """Without case, quotes, Markdown, extra spaces or final punctuation."""
    plain = _EMPHASIS.sub("", _QUOTES.sub("", unicodedata.normalize("NFKC", text).casefold()))
    return _spaced(plain).rstrip(f" ,;:{_STOPS}")


def copied(answer: str, questions: Collection[str], echoes: Collection[str], *, cut: bool) -> list[str]:
    """The question that the answer copies first, or else the echo. Several, if nothing tells them apart.

    A question inside a longer copy does not count. With `cut`, the start of a text counts, where it ends the answer.
    """
    best = _first_copies(answer, questions, echoes, cut, undressed)
    # Dress is ignored only where it is not what tells two questions apart.
    for spelling in (str.strip, _spaced, _uncased) if len(best) > 1 else ():
        if len(narrowed := _first_copies(answer, best, (), cut, spelling)) == 1:
            return narrowed
    return best


def meant(answer: str, questions: Collection[str], echoes: Collection[str], *, cut: bool) -> str | None:
    """The question that the answer rewords, leaving its echoes aside.

    Against each other question, the answer must have most of the words that only this one has, and few of the other's.
    """
    text = undressed(answer)
    for copy in _copies(answer, echoes, cut, undressed):
        text = text[: copy.start] + " " * (copy.end - copy.start) + text[copy.end :]
    given = _words(text)
    words = {question: _words(undressed(question)) for question in questions}

    def share(of: frozenset[str]) -> float:
        return len(of & given) / max(1, len(of))

    def beats(own: frozenset[str], other: frozenset[str]) -> bool:
        return share(own - other) > 0.5 > share(other - own)

    for question, own in words.items():
        resembles = 2 * len(own & given) > min(len(own), len(given))
        if resembles and all(beats(own, other) for rival, other in words.items() if rival != question):
            return question
    return None


def _first_copies(
    answer: str, questions: Collection[str], echoes: Collection[str], cut: bool, spelling: Spelling
) -> list[str]:
    copies = list(_copies(answer, dict.fromkeys([*questions, *echoes]), cut, spelling))
    spans = {copy[:2] for copy in copies}
    outermost = [c for c in copies if not any(s <= c.start and c.end <= e and (s, e) != c[:2] for s, e in spans)]
    chosen = [copy for copy in outermost if copy.text in questions] or outermost
    first = min((copy.start for copy in chosen), default=0)
    return [copy.text for copy in chosen if copy.start == first]


def _copies(answer: str, texts: Collection[str], cut: bool, spelling: Spelling) -> Iterator[Quotation]:
    # A cap can fall inside a character.
    answer = spelling(answer.rstrip("\ufffd") if cut else answer)
    for text in texts:
        if not (whole := spelling(text)):
            continue
        lost_its_stop = text.rstrip()[-1] in _STOPS and whole[-1] not in _STOPS
        end = 0
        while (start := answer.find(whole, end)) >= 0:
            end = start + len(whole)
            # "Is it safe?" is not copied in "Is it safe to drive?".
            ends = _SENTENCE_END.match(answer, end) if lost_its_stop else is_boundary(answer, end)
            if ends and is_boundary(answer, start):
                yield Quotation(start, end, text)
        # Words may lead up to a cut copy, which must make up most of the answer.
        for start in range(max(0, len(answer) - len(whole) + 1), (len(answer) + 1) // 2) if cut else ():
            if whole.startswith(answer[start:]) and is_boundary(answer, start):
                yield Quotation(start, len(answer), text)
                break


def is_boundary(text: str, index: int) -> bool:
    """Whether no word or number is cut at `index`. Scripts of wide characters put no spaces between their words."""
    before, after = text[max(0, index - 2) : index], text[index : index + 2]
    neighbours = before[-1:] + after[:1]
    in_word = len(neighbours) == 2 and all(c.isalnum() and unicodedata.east_asian_width(c) != "W" for c in neighbours)
    return not in_word and not any(re.fullmatch(r"\d[^\w\s]\d", s) for s in (before + after[:1], before[-1:] + after))


def _spaced(text: str) -> str:
    return " ".join(text.split())


def _uncased(text: str) -> str:
    return _spaced(text).casefold()


@lru_cache(4096)
def _words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text)) - _FUNCTION_WORDS
