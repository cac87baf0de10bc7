"""Converts the items of OpenAI Responses, Anthropic and ShareGPT to OpenAI chat messages.

Each item says what it is by its own keys, so no format is guessed. What cannot be converted raises ValueError.
"""

from __future__ import annotations

import json
from typing import Any

from kvsplice.audit.logs.dialects import respelt
from kvsplice.conversation.messages import Json

_ROLES = {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "ai": "assistant",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
    "ipython": "tool",
}
ENCRYPTED_REASONING = "encrypted reasoning"
# It changes with every request, and servers drop it or pin it before they look at their cache.
_BILLING_HEADER = "x-anthropic-billing-header"
_THOUGHT_KEYS = ("thinking", "reasoning", "text", "content", "summary")
_CALL_INPUTS = ("arguments", "input", "action", "operation")
_MEDIA_KEYS = ("audio", "audios", "image", "images", "video", "videos", "files", "attachments")


class Converter:
    """Gathers one side's `messages`, and any `tools` that stand among them.

    `unread` has the kinds of content that only their provider can read or act on, and `passed_over` counts the records
    that hold no message.
    """

    def __init__(self, items: Any, name: str) -> None:
        self.messages: list[Json] = []
        self.tools: list[Json] = []
        self.unread: set[str] = set()
        self.passed_over = 0
        # In the Responses format, one assistant turn is several items: reasoning, text and calls.
        self._turn_goes_on = False
        if not isinstance(items, list):
            raise ValueError(f"{name}: expected a list of messages")
        for index, item in enumerate(items):
            try:
                self._add(respelt(item))
            except KeyError as missing:
                raise ValueError(f"{name}.{index}: it has no {missing}") from None
            except (TypeError, AttributeError):
                raise ValueError(f"{name}.{index}: this is not a message in a known format") from None
            except ValueError as error:
                raise ValueError(f"{name}.{index}: {error}") from None

    def _add(self, item: Json) -> None:
        kind = str(item.get("type") or "")
        if kind == "additional_tools":
            self.tools += item["tools"]
            self.unread.add("the place of additional_tools")
        elif item.get("role") == "tool" and isinstance(item.get("content"), dict) and "function" in item["content"]:
            # Langfuse lists a LangChain run's tools among its messages.
            self.tools.append(item["content"])
        elif "role" in item and _known_role(item["role"]) is None and not {"content", "tool_calls"} & item.keys():
            self.passed_over += 1
        elif "role" in item:
            self._add_message(item)
        elif "from" in item:
            self._add_sharegpt_turn(item)
        elif kind.endswith("_call"):
            self._add_call(item, kind)
        elif kind.endswith("_call_output"):
            self._append({"role": "tool", "tool_call_id": item.get("call_id"), "content": _result_text(item["output"])})
        elif kind == "reasoning":
            self._add_reasoning(item)
        elif kind == "compaction":
            self.unread.add("an encrypted compaction")
        else:
            raise ValueError(f"an item of type {kind!r} cannot be audited" if kind else "a message needs a role")

    def _add_call(self, item: Json, kind: str) -> None:
        if kind in ("image_generation_call", "computer_call"):
            raise ValueError(f"only text content can be audited, and this is an item of type {kind!r}")
        key = next((key for key in _CALL_INPUTS if key in item), "arguments")
        arguments = {key: item[key]} if key == "input" else item.get(key, {})
        name = item["name"] if kind == "function_call" else item.get("name", kind.removesuffix("_call"))
        call_id = item.get("call_id", item.get("id") if "output" in item else None)
        self._open_reply().setdefault("tool_calls", []).append(_call(name, arguments, call_id))
        self._turn_goes_on = True
        if item.get("output") is not None:
            self._append({"role": "tool", "tool_call_id": call_id, "content": _result_text(item["output"])})
        elif "call_id" not in item and kind != "function_call":
            self.unread.add(f"the result of a {kind}")

    def _add_message(self, item: Json) -> None:
        message = {**item, "role": _role(item["role"])}
        if legacy := message.pop("function_call", None):
            message["tool_calls"] = [*(message.get("tool_calls") or []), _call(legacy["name"], legacy["arguments"])]
        refuse_media(message)
        if message.get("refusal") and not message.get("content"):
            message["content"] = message["refusal"]
        for key in ("reasoning", "thinking"):
            if isinstance(message.get(key), str) and not message.get("reasoning_content"):
                message["reasoning_content"] = message[key]
        if isinstance(message.get("content"), list):
            self._add_blocks(message)
        else:
            self._append(message)

    def _add_blocks(self, message: Json) -> None:
        """Anthropic puts tool results in a user message, ahead of its text. Each becomes a message."""
        texts, thoughts, calls, results = [], [], [], []
        for block in message["content"]:
            kind = block.get("type") if isinstance(block, dict) else "text"
            if kind in ("tool_use", "mcp_tool_use", "server_tool_use"):
                calls.append(_call(block["name"], block.get("input", {}), block.get("id")))
            elif kind == "tool_result":
                results.append(block)
            elif str(kind).endswith("_tool_result"):
                # The provider ran this tool within the reply.
                self.unread.add(f"the place of a {kind}")
                texts.append(_result_text(block.get("content")))
            elif kind in ("thinking", "reasoning"):
                thoughts.append(text_of(next((block[key] for key in _THOUGHT_KEYS if block.get(key)), "")))
            elif kind == "redacted_thinking":
                self.unread.add(ENCRYPTED_REASONING)
            else:
                texts.append(block)
                if kind == "compaction":
                    self.unread.add("the dropping of turns before a compaction")
        for result in results:
            content = text_of(result.get("content"))
            self._append({"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": content})
            if result.get("is_error"):
                self.unread.add("is_error")
        if thoughts:
            message["reasoning_content"] = "\n".join(thoughts)
        if calls:
            message["tool_calls"] = [*(message.get("tool_calls") or []), *calls]
        if texts or calls or thoughts or not results:
            self._append({**message, "content": text_of(texts)})

    def _add_sharegpt_turn(self, turn: Json) -> None:
        if turn["from"] != "function_call":
            self._append({"role": _role(turn["from"]), "content": turn["value"]})
            return
        called = from_json_text(turn["value"], "a function call")
        functions = called if isinstance(called, list) else [called]
        calls = [_call(function["name"], function.get("arguments", {})) for function in functions]
        self._append({"role": "assistant", "content": "", "tool_calls": calls})

    def _add_reasoning(self, item: Json) -> None:
        if not item.get("content") and item.get("encrypted_content"):
            self.unread.add(ENCRYPTED_REASONING)
        if thought := text_of(item.get("content") or item.get("summary")):
            self._open_reply()
            self.messages[-1] = _one_turn(self.messages[-1], {"reasoning_content": thought})
            self._turn_goes_on = True

    def _append(self, message: Json) -> None:
        if self._turn_goes_on and message["role"] == "assistant":
            message = _one_turn(self.messages.pop(), message)
        self.messages.append(message)
        self._turn_goes_on = False

    def _open_reply(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self._append({"role": "assistant", "content": ""})
        return self.messages[-1]


def _one_turn(earlier: Json, later: Json) -> Json:
    """Two items of one reply, as llama.cpp and vLLM join them."""
    turn = earlier | later
    for key in ("content", "reasoning_content"):
        if earlier.get(key):
            turn[key] = "\n".join(filter(None, [earlier[key], later.get(key)]))
    if earlier.get("tool_calls"):
        turn["tool_calls"] = [*earlier["tool_calls"], *(later.get("tool_calls") or [])]
    return turn


def refuse_media(fields: Json, keys: tuple[str, ...] = _MEDIA_KEYS) -> None:
    for key in (key for key in keys if fields.get(key)):
        raise ValueError(f"only text content can be audited, and this has {key}")


def text_of(content: Any) -> str:
    """Text, or parts of text joined by line breaks, as vLLM and llama.cpp join them."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ValueError("content must be text, or a list of parts")
    return "\n".join(text for text in map(_part_text, content) if not text.startswith(_BILLING_HEADER))


def from_json_text(value: Any, what: str) -> Any:
    """ShareGPT files hold tools and calls as JSON inside a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(f"{what} is text that is not valid JSON") from None


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    text = part.get("text", part.get("refusal")) if isinstance(part, dict) else None
    if kind == "tool_reference":
        text = part["tool_name"]
    elif kind in ("compaction", "search_result"):
        text = _titled(part, text_of(part.get("content")))
    elif kind == "document" and part["source"].get("type") in ("text", "content"):
        text = _titled(part, text_of(part["source"].get("data", part["source"].get("content"))))
    if not isinstance(text, str):
        raise ValueError(f"only text content can be audited, and this has a part of type {kind!r}")
    return text


def _titled(part: Json, text: str) -> str:
    return "\n".join(filter(None, [part.get("title"), part.get("context"), text]))


def _result_text(output: Any) -> str:
    """A tool's output. Records that are no parts of content, such as a shell's exit code, are given as their JSON."""
    parts = output if isinstance(output, list) else [output]
    kinds = {str(part.get("type")) for part in parts if isinstance(part, dict)}
    if any(word in kind for kind in kinds for word in ("text", "image", "file", "document", "audio", "screenshot")):
        return text_of(parts)
    return json.dumps(output, ensure_ascii=False) if kinds else text_of(output)


def _known_role(name: object) -> str | None:
    role = str(name).strip().lower()
    return _ROLES.get(role, role) if role in (*_ROLES, *_ROLES.values()) else None


def _role(name: object) -> str:
    if (role := _known_role(name)) is None:
        raise ValueError(f"its role is {name!r}, and must be system, user, assistant or tool")
    return role


def _call(name: str, arguments: Any, call_id: str | None = None) -> Json:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": call_id, **call} if call_id else call
