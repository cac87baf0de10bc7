"""Finds edits that a chat template does not show, which would otherwise be scored as harmless."""

from __future__ import annotations

import json
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any

from kvsplice.audit.history import substance
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.renderer import Message


def require_visible_edits(chat: Chat, cached: list[Message], visible: list[Message], tools: Any) -> None:
    """A hidden change to what was said or called is refused, and so is a case with only hidden changes."""

    def rendered(messages: list[Message]) -> str | None:
        try:
            return chat.render(messages, prompt=False, tools=tools)
        except KvspliceError:
            return None

    original = rendered(cached)
    changes = [(what, matters, rendered(edited) == original) for what, matters, edited in _changes(cached, visible)]
    for what, matters, hidden in changes:
        if hidden and (matters or all(hidden for _, _, hidden in changes)):
            raise KvspliceError(
                f"The messages differ in {what}, but this model's chat template renders them alike, so the edit "
                "cannot be tested. Use a model whose template shows it."
            )


def ignores_tool_calls(chat: Chat, messages: list[Message], tools: Any) -> bool:
    renamed = [
        {**message, "tool_calls": [{**call, "function": {**call["function"], "name": "x" * 9}} for call in calls]}
        if (calls := message.get("tool_calls"))
        else message
        for message in messages
    ]
    return renamed != messages and chat.render(renamed, tools=tools) == chat.render(messages, tools=tools)


def _changes(cached: list[Message], visible: list[Message]) -> Iterator[tuple[str, bool, list[Message]]]:
    """Each change's place, whether it is to what was said or called, and `cached` with it alone applied."""
    ours, theirs = ([json.dumps(m, sort_keys=True) for m in messages] for messages in (cached, visible))
    for tag, start, end, new_start, new_end in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        if tag == "equal" or (tag == "insert" and start == len(cached)):
            continue
        for index, new in zip(range(start, end), visible[new_start:new_end], strict=False):
            old = cached[index]
            for field in ("content", "tool_calls") if old["role"] == new["role"] else ():
                if substance(old, field) != substance(new, field):
                    edited = {key: value for key, value in {**old, field: new.get(field)}.items() if value is not None}
                    yield f"cached.{index}.{field}", True, [*cached[:index], edited, *cached[index + 1 :]]
        yield f"cached.{start}", tag != "replace", [*cached[:start], *visible[new_start:new_end], *cached[end:]]
