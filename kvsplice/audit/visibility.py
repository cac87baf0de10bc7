"""What of a case the chat template shows. An edit that it hides would otherwise be scored as harmless."""

from __future__ import annotations

import json
from dataclasses import replace
from itertools import zip_longest

from kvsplice.conversation.alignment import between, pair_identical
from kvsplice.conversation.history import calls_of, substance
from kvsplice.conversation.places import CALL, CONTENT, REASONING, MessagePart
from kvsplice.conversation.rendering import Rendering
from kvsplice.interventions.errors import KvspliceError

TOOL_CALLS = "tool calls"
_CONTENT_OF = {"system": "system text", "user": "user text", "assistant": "replies", "tool": "tool results"}


class Shown:
    """Which parts of one side's messages reach the prompt."""

    def __init__(self, side: Rendering) -> None:
        self.side, self.messages = side, side.messages
        self._parts = side.marked.ends
        self._speaking = {part.message for part in self._parts if part.kind != REASONING}

    def shows(self, index: int, kind: str, call: int = 0) -> bool:
        return MessagePart(index, kind, call) in self._parts

    def shows_any_of(self, indices: range) -> bool:
        return any(index in self._speaking for index in indices)

    def hides_tools(self) -> bool:
        side = self.side
        if not side.prompt.tools:
            return False
        without = Rendering(side.chat, replace(side.prompt, tools=None))
        return without.text(self.messages) == side.text(self.messages)

    def left_out(self) -> list[str]:
        """The kinds of content that the template drops. Dropping only the older reasoning is what it is meant to do."""
        kinds = {"tools"} if self.hides_tools() else set()
        for index, message in enumerate(self.messages):
            if message["content"].strip() and not self.shows(index, CONTENT):
                kinds.add(_CONTENT_OF[message["role"]])
            if not all(self.shows(index, CALL, call) for call in range(len(message.get("tool_calls", [])))):
                kinds.add(TOOL_CALLS)
        asked = max((index for index, message in enumerate(self.messages) if message["role"] == "user"), default=0)
        reasoned = [index for index, message in enumerate(self.messages) if message.get("reasoning_content")]
        if any(index > asked and not self.shows(index, REASONING) for index in reasoned):
            kinds.add("reasoning")
        return sorted(kinds)


def require_visible_edits(cached: Shown, visible: Shown) -> None:
    """Refuse a hidden change to the tools, or to what was said or called."""
    if cached.side.prompt.tools != visible.side.prompt.tools:
        swapped = Rendering(visible.side.chat, replace(visible.side.prompt, tools=cached.side.prompt.tools))
        if swapped.text(visible.messages) == visible.side.text(visible.messages):
            raise _hidden("their tools")
    ours, theirs = ([json.dumps(message, sort_keys=True) for message in side.messages] for side in (cached, visible))
    for gone, come in between(pair_identical(ours, theirs, lambda _: 1), len(ours), len(theirs)):
        is_appended = gone.start == len(ours)
        is_shown = cached.shows_any_of(gone) or visible.shows_any_of(come)
        if not (gone and come) and not is_appended and not is_shown:
            raise _hidden(f"cached.{gone.start}")
        roles = [cached.messages[old]["role"] for old in gone], [visible.messages[new]["role"] for new in come]
        # Otherwise whole turns gave way to others, as in a compaction, and no message stands for another.
        if roles[0] == roles[1][: len(gone)] or not is_shown:
            for old, new in zip(gone, come, strict=False):
                _require_visible_change(cached, old, visible, new)


def require_some_visible_edit(cached: Rendering, visible: Rendering) -> None:
    """Refuse a case whose messages differ only in what the template drops, such as old reasoning."""
    held = visible.messages[: len(cached.messages)]
    same_setting = cached.prompt == visible.prompt.with_messages(cached.messages)
    if held != cached.messages and same_setting and cached.text(held) == cached.text(cached.messages):
        first = next(index for index, message in enumerate(cached.messages) if held[index : index + 1] != [message])
        raise _hidden(f"cached.{first}")


def _require_visible_change(cached: Shown, old: int, visible: Shown, new: int) -> None:
    before, after = cached.messages[old], visible.messages[new]
    if before["role"] != after["role"]:
        return
    changed = [(CONTENT, 0, "content")] if substance(before) != substance(after) else []
    is_replaced = changed and bool(calls_of(before)) != bool(calls_of(after))
    if is_replaced and (cached.shows(old, CONTENT) or visible.shows(new, CONTENT)):
        return
    calls = zip_longest(calls_of(before), calls_of(after))
    changed += [(CALL, number, "tool_calls") for number, (ours, theirs) in enumerate(calls) if ours != theirs]
    for kind, number, field in changed:
        if not (cached.shows(old, kind, number) or visible.shows(new, kind, number)):
            raise _hidden(f"cached.{old}.{field}")


def _hidden(place: str) -> KvspliceError:
    return KvspliceError(
        f"The two sides differ in {place}, but this model's chat template renders them alike, so the edit "
        "cannot be tested. Use a model whose template shows it."
    )
