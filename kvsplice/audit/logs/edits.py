"""The edits by which `--edit` makes cases of a whole conversation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvsplice.conversation.messages import Json, awaits_answer

MASK = "[output omitted]"


class EditedTurn(NamedTuple):
    """The case at the turn of index `answered`. Visible messages from `new_from` on are not in the cache."""

    answered: int
    cached: list[Json]
    visible: list[Json]
    new_from: int


def drop_oldest(history: list[Json]) -> list[Json]:
    """Without the first exchange. Where one task is all that the user said, without its first call and results."""
    for role in ("user", "assistant"):
        starts = [index for index, message in enumerate(history) if message["role"] == role]
        if len(starts) > 1:
            return history[: starts[0]] + history[starts[1] :]
    return history


def mask_tool_results(history: list[Json]) -> list[Json]:
    return [{**message, "content": MASK} if message["role"] == "tool" else message for message in history]


EDITS: dict[str, Callable[[list[Json]], list[Json]]] = {
    "drop-oldest": drop_oldest,
    "mask-tool-results": mask_tool_results,
}


def edited_turns(messages: list[Json], edit: str) -> Iterator[EditedTurn]:
    """From the last turn backwards, each one that the model answers and whose history the edit changes."""
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    ends = [*replies[1:], len(messages)]
    for reply, end in reversed(list(zip(replies, ends, strict=False))):
        cached, new = messages[: reply + 1], messages[reply + 1 : end]
        if new and awaits_answer(new[-1]["role"]) and (history := EDITS[edit](cached)) != cached:
            yield EditedTurn(end - 1, cached, history + new, len(history))
