"""The note that tells a model what has changed, and where it stands."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from kvsplice.conversation.alignment import gaps
from kvsplice.conversation.places import Places
from kvsplice.policies.cache import Cache, Request
from kvsplice.policies.passages import BLANK_LINE

NOTE = (
    "Note: the text above has been edited, and now reads {quotes}. "
    "This overrides any earlier value, and any conclusion that was drawn from it."
)
_SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s)|[。！？]|(?=\s*$))", re.MULTILINE)
# Of a longer sentence, such as a line of JSON, only some characters are quoted on each side of its edits.
_LONGEST_SENTENCE, _CONTEXT = 240, 60


class Change(NamedTuple):
    """What is quoted of one sentence, and the index of its message."""

    quote: str
    message: int


def changed_sentences(cache: Cache, request: Request) -> list[Change]:
    """The request's sentences that hold an edit with stale tokens after it. One that has only moved is no change."""
    cached_texts = request.transcript.chat.pieces(cache.ids)
    cached = Counter(match[0] for _, match in _sentences(cached_texts, cache.conversation.layout.places))
    visible = list(_sentences(request.texts, request.turns))
    new = Counter(match[0] for _, match in visible) - cached

    blocks, offsets = request.transcript.alignment.blocks, _offsets(request.texts)
    edits = [
        (offsets[edit.start], offsets[edit.stop])
        for _, edit in gaps(blocks, blocks[-1].cached_end, blocks[-1].visible_end)
    ]
    changes = []
    for message, sentence in visible:
        own = [(start, end) for start, end in edits if start <= sentence.end() and sentence.start() <= end]
        if own and sentence[0] in new:
            changes.append(Change(_cropped(sentence, own), message))
    return changes


def noted_message(request: Request, changes: Sequence[Change]) -> str:
    """The last message with its note, which stands after every change, and before the question where it can."""
    last, text = len(request.messages) - 1, request.messages[-1]["content"]
    note = NOTE.format(quotes=" and ".join(f'"{quote}"' for quote in dict.fromkeys(c.quote for c in changes)))
    own_quotes = [change.quote for change in changes if change.message == last]
    if not own_quotes:
        return f"{note}\n\n{text}"
    last_paragraph = max((match.end() for match in BLANK_LINE.finditer(text.rstrip())), default=0)
    above, question = text[:last_paragraph], text[last_paragraph:]
    if above and not any(quote in question for quote in own_quotes):
        return f"{above}{note}\n\n{question}"
    return f"{text}\n\n{note}"


def _sentences(texts: Sequence[str], turns: Places) -> Iterator[tuple[int, re.Match[str]]]:
    """Each sentence or line, after the index of its message."""
    whole, offsets = "".join(texts), _offsets(texts)
    for message, turn in enumerate(turns):
        if turn:
            yield from ((message, m) for m in _SENTENCE.finditer(whole, offsets[turn.start], offsets[turn.stop]))


def _offsets(texts: Sequence[str]) -> list[int]:
    return [0, *accumulate(map(len, texts))]


def _cropped(sentence: re.Match[str], edits: Sequence[tuple[int, int]]) -> str:
    """In whole words, where it has spaces."""
    if len(sentence[0]) <= _LONGEST_SENTENCE:
        return sentence[0].removesuffix(".")
    first, last = edits[0][0] - _CONTEXT, edits[-1][1] + _CONTEXT
    quote = sentence.string[max(first, sentence.start()) : min(last, sentence.end())]
    if first > sentence.start():
        quote = re.sub(r"\A\S{0,20}\s+", "", quote)
    if last < sentence.end():
        quote = re.sub(r"\s+\S{0,20}\Z", "", quote)
    return quote
