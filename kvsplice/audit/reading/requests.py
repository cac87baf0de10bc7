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
# Keys that the audit reads itself, or that change neither the prompt nor a greedy answer. Any other gets a note.
_READ = (*MESSAGE_KEYS, *_SYSTEM_KEYS, "tools", "functions", "chat_template_kwargs")
_OF_A_CASE = ("id", "custom_id", "cached", "visible", "expected", "choices", "new_from")
_SAMPLING = (
    "temperature top_p top_k min_p seed n logprobs top_logprobs max_tokens max_completion_tokens max_output_tokens"
)
_TRANSPORT = "model stream stream_options store include background user metadata service_tier safety_identifier"
_CACHING = "cache_control cached_tokens cache_prompt cache_salt prompt_cache_key prompt_cache_retention"
_BOOKKEEPING = "timestamp created created_at session_id sessionid conversation_id request_id epoch target tags usage"
_HARMLESS = {*_READ, *_OF_A_CASE, *f"{_SAMPLING} {_TRANSPORT} {_CACHING} {_BOOKKEEPING}".split()}
# Options that are harmless at these values.
_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "tool_choice": ("auto", {"type": "auto"}),
    "function_call": ("auto",),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    "text": ({"format": {"type": "text"}},),
    "thinking": ({"type": "disabled"},),
    "truncation": ("disabled",),
    "add_generation_prompt": (True,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
}
_MOST_NAMED = 40


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    unsimulated: frozenset[str]
    """What it holds that a real server acts on, and the audit cannot."""
    passed_over: int = 0
    """How many records among its messages hold none."""


class _Checked(BaseModel):
    messages: Messages
    tools: list[Json] | None
    chat_template_kwargs: Json


def holds_messages(value: Any) -> bool:
    """Whether it is a case, a request or a conversation, sound or not."""
    keys = {str(key).strip().lower() for key in value} if isinstance(value, dict) else set()
    return bool(keys & {*MESSAGE_KEYS, "cached", "visible"})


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
    return Request(Prompt(messages, prompt.tools or None, prompt.variables), request.unsimulated, request.passed_over)


def read_side(body: Json, items: Any, name: str) -> Request:
    """`items` as chat messages, under the system text and tools of `body`. `name` is their key, for mistakes."""
    converted = Converter(items, name)
    system = [{"role": "system", "content": text} for key in _SYSTEM_KEYS if (text := text_of(body.get(key)))]
    is_sharegpt = any("from" in item and "role" not in item for item in items)
    tools = _tools(body, wrap_bare=is_sharegpt)
    if converted.tools:
        tools = [*(tools or []), *(_tools({"tools": converted.tools}, wrap_bare=False) or [])]
    options = {
        key[:_MOST_NAMED]
        for key, value in body.items()
        if _HARMLESS.isdisjoint((key, key.removeprefix("cached_")))
        and value not in (None, "", [], {}, *_DEFAULTS.get(key, ()))
    }
    hosted = {f"the hosted tool {tool['type']}" for tool in tools or [] if tool.get("type", "function") != "function"}
    prompt = Prompt([*system, *converted.messages], tools, body.get("chat_template_kwargs") or {})
    return Request(prompt, frozenset(options | hosted | converted.unread), converted.passed_over)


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
