"""Which visible messages are new, as opposed to cached ones that were kept or edited."""

from __future__ import annotations

import re

from rapidfuzz.distance import Indel

from kvsplice.conversation.alignment import SAME_TURN_SHARE, pair_identical
from kvsplice.conversation.messages import Json

# Logs are read before any checkpoint is, so reasoning inside a reply is known only by a closing tag named for it.
THOUGHTS = re.compile(r"\A.*[<\[]/[\w:]*(?:think|thought|reason)[\w:]*[>\]]", re.DOTALL | re.IGNORECASE)

# Without a checkpoint, a trace is known only by its tags. One that is left open runs to the end.
_TRACE_OPENING = re.compile(r"\s*[<\[][\w:]*think\w*[>\]]", re.IGNORECASE)
_TRACE = re.compile(r".*?(?:[<\[]/[\w:]*think\w*[>\]]|\Z)", re.IGNORECASE | re.DOTALL)


def without_trace(text: str, *, in_trace: bool = False) -> str:
    """For a reply that no checkpoint has read. With `in_trace`, its prompt opened the trace."""
    return (_TRACE.sub("", text, count=1) if in_trace or _TRACE_OPENING.match(text) else text).strip()


def substance(message: Json) -> str:
    """Its text. Outer spaces and old reasoning are not part of what was said."""
    text: str = message["content"]
    return (THOUGHTS.sub("", text) if message["role"] == "assistant" else text).strip()


def calls_of(message: Json) -> list[Json]:
    """Without their ids."""
    return [call["function"] for call in message.get("tool_calls", [])]


def what_it_says(message: Json) -> str:
    """Its role, its substance and its calls. Two messages that say the same are the same turn."""
    return f"{message['role']} {substance(message)} {calls_of(message) or ''}"


def is_sent_again(request: list[Json], following: list[Json]) -> bool:
    """Whether the later request has the same turns, each perhaps edited."""
    return len(request) == len(following) and _edited_in_place(request, following)


def first_new_message(cached: list[Json], visible: list[Json]) -> int:
    """The index from which visible messages are new.

    All up to the last unchanged message is held by the cache. What the cache has after that was
    either edited in place, or rolled back to make way for new messages.
    """
    rest, start = _after_last_unchanged(cached, visible)
    if _edited_in_place(rest, visible[start:]):
        return start + len(rest)
    # After a rollback, the turn to answer is sent again even if it is unchanged.
    return min(start, len(visible) - 1)


def reply_to(request: list[Json], following: list[Json]) -> int | None:
    """The index of the model's reply to `request` in the request that follows, if that goes on from it."""
    rest, start = _after_last_unchanged(request, following)
    index = start + len(rest)
    goes_on = _edited_in_place(rest, following[start:]) and index < len(following)
    return index if goes_on and following[index]["role"] == "assistant" else None


def _after_last_unchanged(cached: list[Json], visible: list[Json]) -> tuple[list[Json], int]:
    """The cached messages after the last one that is unchanged, and the visible index after it."""
    ours, theirs = list(map(what_it_says, cached)), list(map(what_it_says, visible))
    kept = [(-1, -1), *pair_identical(ours, theirs, lambda index: len(ours[index]))]
    while len(kept) > 1:
        cached_step, visible_step = kept[-1][0] - kept[-2][0], kept[-1][1] - kept[-2][1]
        # A lone match after a longer stretch of other messages is chance: another "OK."
        if not 1 < cached_step < visible_step:
            break
        kept.pop()
    last_cached, last_visible = kept[-1]
    return cached[last_cached + 1 :], last_visible + 1


def _edited_in_place(rest: list[Json], later: list[Json]) -> bool:
    pairs = zip(rest, later, strict=False)
    return len(later) >= len(rest) and all(_is_edit(old, new, alone=len(rest) == 1) for old, new in pairs)


def _is_edit(old: Json, new: Json, *, alone: bool) -> bool:
    """One changed reply or tool result is an edit whatever it says. Anything else must keep half its words."""
    if old["role"] != new["role"] or _call_ids(old) != _call_ids(new):
        return False
    if alone and old["role"] != "user":
        return True
    return Indel.normalized_similarity(_words(old), _words(new)) >= SAME_TURN_SHARE


def _call_ids(message: Json) -> list[object]:
    return [message.get("tool_call_id"), *(call.get("id") for call in message.get("tool_calls", []))]


def _words(message: Json) -> list[str]:
    """Without the role. In other scripts than Latin, each letter counts as a word."""
    return re.findall(r"[a-z0-9]+|\w", what_it_says(message).casefold())[1:]
