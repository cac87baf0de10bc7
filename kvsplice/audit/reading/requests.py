"""One request or conversation, with the system text, tools and options that stand beside its messages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from kvsplice.audit.cases import Messages
from kvsplice.audit.messages import Json, Prompt
from kvsplice.audit.reading.formats import Converter, from_json_text, text_of

MESSAGE_KEYS = ("messages", "input", "conversations", "conversation")
_SYSTEM_KEYS = ("system", "instructions", "system_prompt")
# The provider holds the rest of such a prompt, so the log does not say what the model saw.
_HELD_BY_THE_SERVER = ("previous_response_id", "conversation", "prompt")
# Options that change a real server's prompt or answer, each with the values that change neither.
_UNSIMULATED: dict[str, tuple[Any, ...]] = {
    "tool_choice": ("auto", {"type": "auto"}),
    "function_call": ("auto",),
    "response_format": ({"type": "text"},),
    "text": ({"format": {"type": "text"}},),
    "output_config": (),
    "thinking": ({"type": "disabled"},),
    "reasoning": (),
    "reasoning_effort": (),
    "documents": (),
    "chat_template": (),
    "context_management": (),
    "mcp_servers": (),
}


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    unsimulated: frozenset[str]
    """What it holds that a real server acts on, and the audit cannot."""


class _Checked(BaseModel):
    messages: Messages
    tools: list[Json] | None
    chat_template_kwargs: Json


def read_request(body: Json) -> Request:
    """A request body or a whole conversation, in any of the formats."""
    key = next((key for key in MESSAGE_KEYS if isinstance(body.get(key), list)), "input")
    if not body.get(key):
        raise ValueError(f"expected cached and visible, or messages under one of {', '.join(MESSAGE_KEYS)}")
    for name in _HELD_BY_THE_SERVER:
        if name != key and body.get(name) and key == "input":
            raise ValueError(f"it has {name}, so part of its prompt is on the server. Log the whole input")
    items = [{"role": "user", "content": body[key]}] if isinstance(body[key], str) else body[key]
    request = read_side(body, items, key)
    prompt = request.prompt
    checked = _Checked.model_validate(
        {"messages": prompt.messages, "tools": prompt.tools, "chat_template_kwargs": prompt.variables}
    )
    messages = [message.model_dump(exclude_none=True) for message in checked.messages]
    return Request(Prompt(messages, prompt.tools or None, prompt.variables), request.unsimulated)


def read_side(body: Json, items: Any, name: str) -> Request:
    """`items` as chat messages, under the system text and tools of `body`. `name` is their key, for mistakes."""
    converted = Converter(items, name)
    system = [{"role": "system", "content": text} for key in _SYSTEM_KEYS if (text := text_of(body.get(key)))]
    is_sharegpt = any("from" in item and "role" not in item for item in items)
    tools = _tools(body, wrap_bare=is_sharegpt)
    options = {key for key, harmless in _UNSIMULATED.items() if body.get(key) and body[key] not in harmless}
    hosted = {f"the hosted tool {tool['type']}" for tool in tools or [] if tool.get("type", "function") != "function"}
    prompt = Prompt([*system, *converted.messages], tools, body.get("chat_template_kwargs") or {})
    return Request(prompt, frozenset(options | hosted | converted.unread))


def _tools(body: Json, *, wrap_bare: bool) -> list[Json] | None:
    """As OpenAI chat has them. A bare function among `tools` stays bare, as a template would be given it."""
    tools = body.get("tools")
    if isinstance(tools, str):
        tools, wrap_bare = from_json_text(tools.strip() or "[]", "tools") or None, True
    if not tools and body.get("functions"):
        tools, wrap_bare = body["functions"], True
    if tools is None:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("tools: expected a list of objects")
    return [_as_chat_tool(tool, wrap_bare) for tool in tools]


def _as_chat_tool(tool: Json, wrap_bare: bool) -> Json:
    if "input_schema" in tool:
        function = {key: tool[key] for key in ("name", "description") if key in tool}
        return {"type": "function", "function": {**function, "parameters": tool["input_schema"]}}
    is_flat = "function" not in tool and (tool.get("type") == "function" or (wrap_bare and "type" not in tool))
    if is_flat:
        return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
    return tool
