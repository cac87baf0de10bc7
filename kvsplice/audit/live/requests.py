"""A case as the chat requests that a server takes."""

from __future__ import annotations

from kvsplice.audit.cases import Case
from kvsplice.audit.messages import Json, Prompt, awaits_answer
from kvsplice.interventions.models.renderer import results_for, with_arguments_as_text

PLACEHOLDER = "(end of history)"
# Logs hold more, such as a Responses item's `status`, which strict servers refuse.
_SENT_FIELDS = ("role", "content", "name", "tool_call_id", "reasoning_content")


def history_of(case: Case) -> Prompt:
    """The cached side, as a request that puts it in a server's cache.

    Servers disagree on a request that ends in a reply: some continue it, some answer it and some refuse it. So a
    placeholder follows the reply, as a result for each of its tool calls or else as a user turn.
    """
    cached = case.prompt("cached")
    last = cached.messages[-1]
    if awaits_answer(last["role"]):
        return cached
    results = results_for(last, PLACEHOLDER)
    return cached.with_messages([*cached.messages, *(results or [{"role": "user", "content": PLACEHOLDER}])])


def as_sent(messages: list[Json]) -> list[Json]:
    """In OpenAI's chat format to the letter, where a call's arguments are JSON text."""
    return [
        {field: message[field] for field in _SENT_FIELDS if field in message}
        | ({"tool_calls": list(map(_call_as_sent, message["tool_calls"]))} if "tool_calls" in message else {})
        for message in map(with_arguments_as_text, messages)
    ]


def _call_as_sent(call: Json) -> Json:
    function = {key: call["function"][key] for key in ("name", "arguments")}
    named = {"id": call["id"]} if call.get("id") else {}
    return {**named, "type": "function", "function": function}
