"""Where each part of each message lands in a rendered conversation, found by rendering it with a mark after each."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from kvsplice.audit.messages import Json
from kvsplice.interventions.models.thinking import REASONING_KEYS

CONTENT, CALL, REASONING = "content", "call", "reasoning"
# Plain letters, which no filter of a template escapes.
_MARK = re.compile(rf"Zq(\d+)({CONTENT}|{CALL}|{REASONING})(\d+)qZ")


class Part(NamedTuple):
    """A message's content, its reasoning, or one of its calls."""

    message: int
    kind: str
    call: int = 0


class Marked(NamedTuple):
    text: str
    """Without the marks."""
    ends: dict[Part, int]
    """Where each part that the template shows ends, in the order of `text`. For a call, that is after its name."""


def marked(render: Callable[[list[Json]], str], messages: list[Json]) -> Marked:
    text = render([_with_marks(message, index) for index, message in enumerate(messages)])
    ends: dict[Part, int] = {}
    removed = 0
    for mark in _MARK.finditer(text):
        ends.setdefault(Part(int(mark[1]), mark[2], int(mark[3])), mark.start() - removed)
        removed += len(mark[0])
    return Marked(_MARK.sub("", text), ends)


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


def _with_marks(message: Json, index: int) -> Json:
    def ending_in_mark(text: str, kind: str, call: int = 0) -> str:
        core = text.rstrip()  # Templates trim.
        return f"{core}Zq{index}{kind}{call}qZ{text[len(core) :]}"

    changed = {
        key: ending_in_mark(text, REASONING) for key in REASONING_KEYS if _has_text(text := message.get(key, ""))
    }
    # A template may refuse text beside a call, so an empty message gets a mark only where it has no call.
    if message["content"].strip() or not message.get("tool_calls"):
        changed["content"] = ending_in_mark(message["content"], CONTENT)
    calls = [
        {**call, "function": {**call["function"], "name": ending_in_mark(call["function"]["name"], CALL, number)}}
        for number, call in enumerate(message.get("tool_calls", []))
    ]
    return {**message, **changed, **({"tool_calls": calls} if calls else {})}


def _has_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
