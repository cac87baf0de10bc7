"""Finds where each message stands in a chat template's text, and so in its tokens.

The messages are rendered once more, with a mark after each part of each. A part's text then lies just before its mark.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein, Postfix, Prefix

from kvsplice.conversation.messages import Json
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.control_tokens import BREAK
from kvsplice.interventions.models.renderer import SLOT, assistant, calling, results_for, user
from kvsplice.interventions.models.replies import ReplyFormat
from kvsplice.interventions.models.thinking import REASONING_KEYS
from kvsplice.interventions.states import Ids

CONTENT, CALL, REASONING = "content", "call", "reasoning"
# Plain letters, which no filter of a template escapes.
_MARK = re.compile(rf"Zq(\d+)({CONTENT}|{CALL}|{REASONING})(\d+)qZ")

Render = Callable[[list[Json]], str]
Places = tuple[range | None, ...]
"""For each message, its characters or its tokens. It is None for one that the template leaves out."""


class MessagePart(NamedTuple):
    """A message's content, its reasoning, or one of its calls."""

    message: int
    kind: str
    call: int = 0


class Marked(NamedTuple):
    text: str
    """Without the marks."""
    ends: dict[MessagePart, int]
    """Where each part that the template shows ends, in the order of `text`. For a call, that is after its name."""


def marked(render: Render, messages: list[Json]) -> Marked:
    text = render([_with_marks(message, index) for index, message in enumerate(messages)])
    ends: dict[MessagePart, int] = {}
    removed = 0
    for mark in _MARK.finditer(text):
        ends.setdefault(MessagePart(int(mark[1]), mark[2], int(mark[3])), mark.start() - removed)
        removed += len(mark[0])
    return Marked(_MARK.sub("", text), ends)


def turn_places(chat: Chat, render: Render, messages: list[Json], shown: Marked) -> Places:
    """Each message's characters in `shown.text`: its text, or for a reply with calls or reasoning all that it wrote."""
    places: dict[int, range] = {}
    for part, end in shown.ends.items():
        if part.kind == CONTENT:
            places[part.message] = _content_place(chat, messages[part.message], shown.text, end)
    if with_more_than_text := {part.message for part in shown.ends if part.kind != CONTENT}:
        # A reply that is shown in several pieces is known by its first.
        for message, written in reversed(reply_places(chat, render, messages, shown)):
            if message in with_more_than_text:
                places[message] = written
    return tuple(places.get(message) for message in range(len(messages)))


def reply_places(chat: Chat, render: Render, messages: list[Json], shown: Marked) -> list[tuple[int, range]]:
    """What the model would have written of `shown.text`: each reply after its header, up to its stop token.

    A template may show a tool's result in the middle of a reply, so one message may be listed several times.
    """
    text, ends = shown
    stops = re.compile("|".join(re.escape(chat.decode((token,))) for token in chat.stops) or "(?!)")
    syntax = reply_format(chat).call_syntax
    leads = {role: _lead_after(role, render) for role in {message["role"] for message in messages}}
    runs = [list(parts) for _, parts in groupby(ends, key=lambda part: part.message)]
    places = []
    for before, run, after in zip([None, *runs], runs, [*runs[1:], None], strict=False):
        message = messages[run[0].message]
        if message["role"] != "assistant":
            continue
        first_end, last_end = ends[run[0]], ends[run[-1]]
        start = ends[before[-1]] if before else 0
        lead = leads[messages[before[-1].message]["role"]] if before else ""
        if header := Prefix.similarity(text[start:first_end], lead):
            start += header
        else:
            start = max(start, first_end - _length(message, run[0]))

        next_end = ends[after[0]] if after else len(text)
        if stop := stops.search(text, last_end, next_end):
            end = stop.start()
        elif syntax and run[-1].kind == CALL and (closer := text.find(syntax.closer, last_end, next_end)) >= 0:
            end = closer + len(syntax.closer)
        else:
            end = last_end
        places.append((run[0].message, range(start, end)))
    return places


def in_tokens(chat: Chat, text: str, ids: Ids, places: Iterable[range | None]) -> Places:
    """The tokens of `ids` that overlap each of `places` in `text`, which those tokens spell, or spell the start of."""
    pieces = chat.pieces(ids)
    in_pieces = position_map(text, "".join(pieces))
    token_ends = list(accumulate(map(len, pieces)))

    def tokens_of(place: range) -> range:
        first = bisect_right(token_ends, in_pieces(place.start))
        last = min(bisect_right(token_ends, in_pieces(place.stop - 1)), len(ids) - 1) if place else first - 1
        # A character that spans several tokens is the piece of the last of them.
        while place and first and not pieces[first - 1]:
            first -= 1
        return range(first, last + 1)

    return tuple(None if place is None else tokens_of(place) for place in places)


def shifted(places: Iterable[range | None], by: int) -> Places:
    return tuple(None if place is None else range(place.start + by, place.stop + by) for place in places)


def position_map(source: Sequence[Hashable], target: Sequence[Hashable]) -> Callable[[int], int]:
    """From a position in `source` to the same place in `target`, which differs from it in a few spots at most."""
    steps = Levenshtein.opcodes(source, target, score_hint=64).as_list()
    starts = [step[1] for step in steps]

    def moved(position: int) -> int:
        if not steps:
            return 0
        _, start, _, new_start, new_end = steps[bisect_right(starts, position) - 1]
        return int(min(new_start + position - start, new_end))

    return moved


@lru_cache(4)
def reply_format(chat: Chat) -> ReplyFormat:
    return ReplyFormat(chat)


def _with_marks(message: Json, index: int) -> Json:
    def ending_in_mark(text: str, kind: str, call: int = 0) -> str:
        core = text.rstrip()  # Templates trim.
        return f"{core}Zq{index}{kind}{call}qZ{text[len(core) :]}"

    changed: Json = {
        key: ending_in_mark(text, REASONING) for key in REASONING_KEYS if _has_text(text := message.get(key, ""))
    }
    # A template may refuse text beside a call, so an empty message gets a mark only where it has no call.
    if message["content"].strip() or not message.get("tool_calls"):
        changed["content"] = ending_in_mark(message["content"], CONTENT)
    if message.get("tool_calls"):
        changed["tool_calls"] = [
            {**call, "function": {**call["function"], "name": ending_in_mark(call["function"]["name"], CALL, number)}}
            for number, call in enumerate(message["tool_calls"])
        ]
    return {**message, **changed}


def _has_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _content_place(chat: Chat, message: Json, text: str, end: int) -> range:
    """A message's content, whose mark is at `end`. A template may trim it, quote it as JSON, or drop its reasoning."""
    content: str = message["content"]
    if content == content.strip() or not _keeps_outer_spaces(chat, message["role"]):
        content = content.strip()
    core = content.rstrip()
    trail = content[len(core) :]
    spellings = [(core, trail), *((_quoted(core, escaped), _quoted(trail, escaped)) for escaped in (False, True))]
    found = []
    for spelling, after in spellings:
        start = end - _length_before(text, end, spelling)
        found.append(range(start, end + len(after) if text.startswith(after, end) else end))
    return max(found, key=len)


def _quoted(text: str, ascii_only: bool) -> str:
    return json.dumps(text, ensure_ascii=ascii_only)[1:-1]


def _length_before(text: str, end: int, spelling: str) -> int:
    """How many characters before `end` spell the end of `spelling`, with the marks that guard control strings."""
    # No more than one character in two is such a mark.
    before = text[max(0, end - 2 * len(spelling)) : end]
    matched = Postfix.similarity(before.replace(BREAK, ""), spelling)
    if matched < len(spelling):
        matched = len(spelling[len(spelling) - matched :].lstrip())
    length = matched
    while (marks := before.count(BREAK, len(before) - length)) > length - matched:
        length = matched + marks
    return int(length)


@lru_cache(16)
def _keeps_outer_spaces(chat: Chat, role: str) -> bool:
    spaced = "\n Zq \n"
    call = calling(("f", {}))
    samples = {
        "system": [{"role": "system", "content": spaced}, user("x")],
        "user": [user(spaced)],
        "assistant": [user("x"), assistant(spaced), user("x")],
        "tool": [user("x"), call, *results_for(call, spaced)],
    }
    try:
        text = chat.render_request(samples[role], None, {}, prompt=True)
    except KvspliceError:
        return False
    return spaced in text or _quoted(spaced, False) in text


def _lead_after(role: str, render: Render) -> str:
    """What stands between the text of a message in `role` and the reply that the model writes to it."""
    call = calling(("f", {}))
    messages = [user("x"), call, *results_for(call, SLOT)] if role == "tool" else [user(SLOT)]
    try:
        return render(messages).partition(SLOT)[2]
    except KvspliceError:
        return ""


def _length(message: Json, part: MessagePart) -> int:
    if part.kind == CALL:
        return len(message["tool_calls"][part.call]["function"]["name"])
    return len(message.get("content" if part.kind == CONTENT else "reasoning_content", "").strip())
