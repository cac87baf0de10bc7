"""Which visible messages are new, as opposed to cached ones that were kept or edited."""

from __future__ import annotations

import re

from rapidfuzz.distance import Indel

from kvsplice.audit.alignment import SAME_TURN_SHARE, best_pairing
from kvsplice.interventions.models.renderer import Message

_THOUGHTS = re.compile(r"\A.*</think>", re.DOTALL)


def substance(message: Message, field: str) -> object:
    """Call ids, outer spaces and old reasoning are not part of what was said."""
    if field == "tool_calls":
        return [call["function"] for call in message.get(field, [])]
    return (_THOUGHTS.sub("", message[field]) if message["role"] == "assistant" else message[field]).strip()


def first_new_message(cached: list[Message], visible: list[Message]) -> int:
    """The index from which visible messages are new.

    All up to the last unchanged message is held by the cache. What the cache has after that was
    either edited in place, or rolled back to make way for new messages.
    """
    ours, theirs = ([_said(message) for message in messages] for messages in (cached, visible))
    kept = [(-1, -1), *best_pairing(len(ours), len(theirs), lambda i, j: len(ours[i]) * (ours[i] == theirs[j]))]
    # A lone match after a longer stretch of other messages is chance: another "OK."
    while len(kept) > 1 and 1 < kept[-1][0] - kept[-2][0] < kept[-1][1] - kept[-2][1]:
        kept.pop()
    rest, start = cached[kept[-1][0] + 1 :], kept[-1][1] + 1
    pairs = list(zip(rest, visible[start:], strict=False))
    if len(pairs) == len(rest) and all(_is_edit(old, new, alone=len(rest) == 1) for old, new in pairs):
        return start + len(rest)
    # After a rollback, the turn to answer is sent again even if it is unchanged.
    return min(start, len(visible) - 1)


def _said(message: Message) -> str:
    return f"{message['role']} {substance(message, 'content')} {substance(message, 'tool_calls') or ''}"


def _is_edit(old: Message, new: Message, *, alone: bool) -> bool:
    """One changed reply or tool result is an edit whatever it says. Anything else must keep half its words."""

    def calls(message: Message) -> list[object]:
        return [message.get("tool_call_id"), *(call.get("id") for call in message.get("tool_calls", []))]

    if old["role"] != new["role"] or calls(old) != calls(new):
        return False
    words = (re.findall(r"[a-z0-9]+|\w", _said(message).casefold())[1:] for message in (old, new))
    return (alone and old["role"] != "user") or Indel.normalized_similarity(*words) >= SAME_TURN_SHARE
