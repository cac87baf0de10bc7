"""Reads the messages and tools that a Python call is given, in any format that an audit's case may have."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import groupby
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kvsplice.audit.logs.formats import read_side
from kvsplice.audit.visibility import TOOL_CALLS, Shown
from kvsplice.conversation.messages import MAX_MESSAGES, Json, Message, Prompt, awaits_answer
from kvsplice.conversation.rendering import Rendering
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.prereg.document import describe_mistakes

Messages = Sequence[str | Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None

_MESSAGES = TypeAdapter(list[Message])
_SHAPE = "A message is a text, or a dictionary with a `role` and a `content`"


def read_messages(given: Messages, earlier: Sequence[Json] = ()) -> list[Json]:
    """`given` in OpenAI's chat format. A plain text takes the role that is due after what precedes it."""
    if (
        isinstance(given, str | Mapping)
        or not hasattr(given, "__len__")
        or not 0 < len(given) <= MAX_MESSAGES - len(earlier)
    ):
        raise KvspliceError(f"Give a list of texts or messages. A conversation has from 1 to {MAX_MESSAGES} turns.")
    messages = list(earlier)
    for are_texts, group in groupby(given, lambda message: isinstance(message, str)):
        if not are_texts:
            messages += _converted(list(group))
            continue
        for text in group:
            is_answer = bool(messages) and awaits_answer(messages[-1]["role"])
            messages.append({"role": "assistant" if is_answer else "user", "content": text})
    return messages[len(earlier) :]


def last_text(given: Messages) -> object:
    """The last message's text, as the very object that was given."""
    *_, last = given
    return last if isinstance(last, str) else last.get("content")


def read_setting(tools: Tools, variables: Mapping[str, Any] | None) -> Prompt:
    """A prompt with no messages yet. `variables` are the chat template's."""
    if not isinstance(variables or {}, Mapping):
        raise KvspliceError("chat_template_kwargs is a dictionary of the template's variables.")
    body = {"tools": list(tools) if isinstance(tools, tuple) else tools, "chat_template_kwargs": dict(variables or {})}
    try:
        prompt = read_side(body, [], "messages").prompt
    except ValueError as error:
        raise KvspliceError(f"{error}.") from None
    # The caller may change theirs later.
    return deepcopy(Prompt([], prompt.tools or None, prompt.variables))


def warn_of_hidden_tools(chat: Chat, prompt: Prompt) -> None:
    """Some templates leave out tools or their calls. The state is then as a server's, and not as the user may think."""
    uses_tools = any(message.get("tool_calls") or message["role"] == "tool" for message in prompt.messages)
    if not (prompt.tools or uses_tools):
        return
    name = chat.checkpoint.name
    if not chat.template:
        raise KvspliceError(f"{name} has no chat template, so it cannot be shown tools or their calls.")
    left_out = Shown(Rendering(chat, prompt)).left_out()
    if hidden := [kind for kind in left_out if kind in ("tools", TOOL_CALLS, "tool results")]:
        warnings.warn(f"The chat template of {name} leaves out the {' and the '.join(hidden)}.", stacklevel=1)


def _converted(items: list[Any]) -> list[Json]:
    if not all(isinstance(item, Mapping) for item in items):
        raise KvspliceError(f"{_SHAPE}.")
    try:
        request = read_side({}, [dict(item) for item in items], "messages")
        messages = _MESSAGES.validate_python(request.prompt.messages)
    except ValidationError as error:
        raise KvspliceError(f"{_SHAPE}: {describe_mistakes(error)}.") from None
    except ValueError as error:
        raise KvspliceError(f"{_SHAPE}: {error}.") from None
    if request.passed_over or request.prompt.tools:
        raise KvspliceError(f"{_SHAPE}, and some of these are not. Give tools as tools=.")
    for what in sorted(request.unsimulated):
        warnings.warn(f"The state leaves out {what}.", stacklevel=2)
    return [deepcopy(message.model_dump(exclude_none=True)) for message in messages]
