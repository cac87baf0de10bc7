"""Messages in OpenAI's chat format, to which every other format is converted."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from kvsplice.interventions.models.thinking import REASONING_KEYS

# A JSON object as a log holds it, or as a chat template takes it.
Json = dict[str, Any]

MAX_MESSAGES, MAX_TOKENS = 500, 32_768


class Open(BaseModel):
    # Logs carry many more fields, and a template may print any of them.
    model_config = ConfigDict(extra="allow")


class Function(Open):
    name: str
    arguments: Any = {}

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, arguments: Any) -> Any:
        """OpenAI sends JSON text, which templates would quote a second time."""
        try:
            return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except ValueError:
            return arguments


class ToolCall(Open):
    function: Function


class Message(Open):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: list[ToolCall] | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        content, calls = message.get("content"), message.get("tool_calls") or None
        if "content" not in message and not calls:
            raise ValueError("a message needs content or tool_calls")
        return {**message, "content": "" if content is None else content, "tool_calls": calls}


@dataclass(frozen=True)
class Prompt:
    """All that a chat template is given for one side of a case."""

    messages: list[Json]
    tools: list[Json] | None = None
    variables: Json = field(default_factory=dict)
    """The request's `chat_template_kwargs`."""

    def with_messages(self, messages: list[Json]) -> Prompt:
        return replace(self, messages=messages)


def awaits_answer(role: str) -> bool:
    return role in ("user", "tool")


def with_text_replaced(message: Json, old: str, new: str) -> Json | None:
    """With `new` for each `old` in its content, its reasoning and its calls' arguments. None if it holds no `old`."""

    def replaced(value: Any, by: str) -> Any:
        if isinstance(value, dict):
            return {key: replaced(inner, by) for key, inner in value.items()}
        if isinstance(value, list):
            return [replaced(inner, by) for inner in value]
        if isinstance(value, str):
            return value.replace(old, by)
        # A number, a boolean or null.
        spelling = json.dumps(value).replace(old, by)
        try:
            return json.loads(spelling)
        except ValueError:
            return spelling

    def changed(by: str) -> Json:
        texts = {key: replaced(message[key], by) for key in ("content", *REASONING_KEYS) if key in message}
        calls = [
            {**call, "function": {**call["function"], "arguments": replaced(call["function"]["arguments"], by)}}
            for call in message.get("tool_calls", [])
        ]
        return {**message, **texts, "tool_calls": calls} if calls else {**message, **texts}

    return None if changed(old + "?") == message else changed(new)
