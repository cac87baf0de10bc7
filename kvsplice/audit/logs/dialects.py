"""Respells the messages of OpenTelemetry, Gemini and LangChain in the blocks and keys that `converter` reads."""

from __future__ import annotations

import json
from typing import Any

from kvsplice.conversation.messages import Json

_LANGCHAIN_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "tool"}


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return "role" in value or {"from", "value"} <= value.keys()


def is_message_list(value: Any) -> bool:
    """LangChain's messages count only in a list of their own, since other logs' events look like them."""
    if not (isinstance(value, list) and value):
        return False
    return any(map(is_message, value)) or all(map(_langchain_role, value))


def is_item(value: Any) -> bool:
    """A message, or an item of the Responses format that stands beside messages."""
    kind = str(value.get("type")) if isinstance(value, dict) else ""
    return is_message(value) or kind in ("reasoning", "compaction") or kind.endswith(("_call", "_call_output"))


def respelt(item: Json) -> Json:
    """An item in none of these dialects is given back as it is."""
    if "parts" in item and not item.get("content"):
        rest = {key: value for key, value in item.items() if key != "parts"}
        return {"role": "user", **rest, "content": blocks_of(item["parts"])}
    return _from_langchain(item, role) if (role := _langchain_role(item)) else item


def blocks_of(parts: Any) -> list[Any]:
    """OpenTelemetry's and Gemini's parts, as Anthropic's blocks."""
    return [
        _block(part) if isinstance(part, dict) else part for part in (parts if isinstance(parts, list) else [parts])
    ]


def _block(part: Json) -> Json:
    kind, text = part.get("type"), part.get("text", part.get("content"))
    if call := part if kind == "tool_call" else part.get("functionCall", part.get("function_call")):
        arguments = call.get("arguments", call.get("args")) or {}
        return {"type": "tool_use", "id": call.get("id"), "name": call["name"], "input": arguments}
    if result := part if kind == "tool_call_response" else part.get("functionResponse", part.get("function_response")):
        response = result["result"] if "result" in result else result["response"]
        content = response if isinstance(response, str) else json.dumps(response, ensure_ascii=False)
        return {"type": "tool_result", "tool_use_id": result.get("id"), "content": content}
    if kind in (None, "text", "reasoning") and isinstance(text, str):
        return {"type": "reasoning" if part.get("thought") else kind or "text", "text": text}
    # Gemini names a part's kind by its key.
    return {"type": kind or next(iter(part), None)}


def _langchain_fields(item: Json) -> Any:
    """LangChain writes a message bare, under `data`, or as the `kwargs` of its class."""
    return item.get("kwargs", item.get("data", item))


def _langchain_role(item: Any) -> str | None:
    fields = _langchain_fields(item) if isinstance(item, dict) and "role" not in item else None
    if not (isinstance(fields, dict) and "content" in fields):
        return None
    class_path = item.get("id") if "kwargs" in item else None
    kind = class_path[-1] if isinstance(class_path, list) and class_path else item.get("type")
    return _LANGCHAIN_ROLES.get(str(kind).removesuffix("Chunk").removesuffix("Message").lower())


def _from_langchain(item: Json, role: str) -> Json:
    fields = _langchain_fields(item)
    calls = [
        {
            "id": call.get("id"),
            "type": "function",
            "function": {"name": call["name"], "arguments": call.get("args", {})},
        }
        for call in fields.get("tool_calls") or ()
    ]
    more = fields.get("additional_kwargs") or {}
    return {
        **{key: more[key] for key in ("reasoning_content", "function_call") if key in more},
        "role": role,
        "content": fields["content"],
        "tool_calls": calls or more.get("tool_calls"),
        **({"tool_call_id": fields["tool_call_id"]} if "tool_call_id" in fields else {}),
    }
