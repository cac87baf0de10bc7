"""What of a case the chat template shows. An edit that it hides would otherwise be scored as harmless."""

from __future__ import annotations

import json
import re
from dataclasses import replace

from kvsplice.audit.history import substance
from kvsplice.audit.messages import Json
from kvsplice.audit.pairing import between, pair_identical
from kvsplice.audit.rendering import Rendering
from kvsplice.interventions.errors import KvspliceError

TOOL_CALLS = "tool calls"
_SAID = ("content", "tool_calls")
_CONTENT_OF = {"system": "system text", "user": "user text", "assistant": "replies", "tool": "tool results"}
_MARK = re.compile(r"⟪(\d+):(content|tool_calls)⟫")


class Shown:
    """Which fields of one side's messages reach the prompt, found by rendering it once with a mark in each."""

    def __init__(self, side: Rendering) -> None:
        self.side, self.messages = side, side.messages
        text = side.text([_marked(message, index) for index, message in enumerate(side.messages)])
        self._shown = {(int(index), field) for index, field in _MARK.findall(text)}

    def shows(self, index: int, field: str) -> bool:
        return (index, field) in self._shown

    def shows_any_of(self, indices: range) -> bool:
        return any(self.shows(index, field) for index in indices for field in _SAID)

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
            if message["content"] and not self.shows(index, "content"):
                kinds.add(_CONTENT_OF[message["role"]])
            if message.get("tool_calls") and not self.shows(index, "tool_calls"):
                kinds.add(TOOL_CALLS)
        has_reasoning = any(message.get("reasoning_content") for message in self.messages)
        if has_reasoning and "reasoning_content" not in self.side.chat.template:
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
    for field in _SAID if before["role"] == after["role"] else ():
        is_shown = cached.shows(old, field) or visible.shows(new, field)
        if not is_shown and substance(before, field) != substance(after, field):
            raise _hidden(f"cached.{old}.{field}")


def _hidden(place: str) -> KvspliceError:
    return KvspliceError(
        f"The two sides differ in {place}, but this model's chat template renders them alike, so the edit "
        "cannot be tested. Use a model whose template shows it."
    )


def _marked(message: Json, index: int) -> Json:
    marked = dict(message)
    # A template may refuse text beside a call, so an empty message gets a mark only where it has no call.
    if message["content"] or not message.get("tool_calls"):
        marked["content"] = f"{message['content']}⟪{index}:content⟫"
    if calls := message.get("tool_calls"):
        name = f"⟪{index}:tool_calls⟫"
        marked["tool_calls"] = [{**call, "function": {**call["function"], "name": name}} for call in calls]
    return marked
