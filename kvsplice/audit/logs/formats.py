"""Reads a request's body in any known format: its messages, its system text, its tools and its options."""

from __future__ import annotations

from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from itertools import takewhile
from typing import Any

from pydantic import BaseModel

from kvsplice.audit.cases import Messages
from kvsplice.audit.logs.converter import Converter, from_json_text, refuse_media, text_of
from kvsplice.audit.logs.dialects import blocks_of
from kvsplice.conversation.messages import Json, Prompt

MESSAGE_KEYS = ("messages", "input", "conversations", "conversation")
_SYSTEM_KEYS = ("system", "instructions", "system_prompt", "systeminstruction", "system_instruction")
SCORING_KEYS = ("expected", "choices")
# A key that is spelt nearly like one of these would silently go unused.
_OPTIONAL_KEYS = (*SCORING_KEYS, "new_from", "tools", "system", "cached_tools", "cached_system")
_NEAR_MISS = 0.8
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


def is_case(body: Json) -> bool:
    """Whether it gives its two sides itself, soundly or not."""
    sides = [body[side] for side in ("cached", "visible") if side in body]
    return len(sides) == 2 or any(isinstance(side, list) for side in sides)


@lru_cache(maxsize=1024)
def meant_key(key: str) -> str | None:
    """The optional key that this one is, or is spelt nearly like."""
    starting = [name for name in SCORING_KEYS if key.startswith(name)]
    near = get_close_matches(key, _OPTIONAL_KEYS, 1, _NEAR_MISS) if key != "cached_tokens" else []
    return next(iter(starting + near), None)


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
    if {message["role"] for message in messages} - {"system"} == {"tool"}:
        raise ValueError(
            "it holds only a tool's result, so the rest of its prompt is on the server. Log the whole input"
        )
    return Request(Prompt(messages, prompt.tools or None, prompt.variables), request.unsimulated, request.passed_over)


def read_side(body: Json, items: Any, name: str) -> Request:
    """`items` as chat messages, under the system text and tools of `body`. `name` is their key, for mistakes."""
    converted = Converter(items, name)
    refuse_media(body, ("images", "videos", "audios"))
    system = [{"role": "system", "content": text} for key in _SYSTEM_KEYS if (text := _system_text(body.get(key)))]
    messages = [*system, *converted.messages]
    if any(str(item.get("role")).lower() == "developer" for item in items):
        messages = _with_one_system_message(messages)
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
    prompt = Prompt(messages, tools, body.get("chat_template_kwargs") or {})
    return Request(prompt, frozenset(options | hosted | converted.unread), converted.passed_over)


def _system_text(system: Any) -> str:
    """Gemini gives it as a message."""
    return text_of(blocks_of(system["parts"]) if isinstance(system, dict) and "parts" in system else system)


def _with_one_system_message(messages: list[Json]) -> list[Json]:
    """vLLM joins the instructions and a developer's message, since many templates take only one."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(opening) < 2:
        return messages
    text = "\n\n".join(filter(None, (text_of(message.get("content")) for message in opening)))
    return [{"role": "system", "content": text}, *messages[len(opening) :]]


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
    return [chat_tool for tool in tools for chat_tool in _declared_in(tool) or [_as_chat_tool(tool, wrap_bare)]]


def _declared_in(tool: Json) -> list[Json]:
    """Gemini lists its functions inside one tool."""
    functions = tool.get("functionDeclarations", tool.get("function_declarations"))
    return [{"type": "function", "function": function} for function in functions] if isinstance(functions, list) else []


def _as_chat_tool(tool: Json, wrap_bare: bool) -> Json:
    if "input_schema" in tool:
        function = {key: tool[key] for key in ("name", "description") if key in tool}
        return {"type": "function", "function": {**function, "parameters": tool["input_schema"]}}
    is_flat = "function" not in tool and (tool.get("type") == "function" or (wrap_bare and "type" not in tool))
    if is_flat:
        return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
    return tool
