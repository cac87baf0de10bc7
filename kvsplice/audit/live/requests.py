"""The requests that a live audit makes of a case: its history, its edit, and the control's history."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import takewhile

from rapidfuzz.distance import Prefix

from kvsplice.audit.cases import Case
from kvsplice.conversation.history import what_it_says
from kvsplice.conversation.messages import Json, Prompt, awaits_answer
from kvsplice.interventions.models.renderer import results_for, with_arguments_as_text

PLACEHOLDER = "(end of history)"
# Logs hold more, such as a Responses item's `status`, which strict servers refuse.
_SENT_FIELDS = ("role", "content", "name", "tool_call_id", "reasoning_content")


def is_edit(cached: Prompt, visible: Prompt) -> bool:
    """Whether the visible side changes or drops something that the cache holds, and does not merely add to it."""
    held, kept = (list(map(what_it_says, side.messages[: len(cached.messages)])) for side in (cached, visible))
    # Clients often leave old reasoning out, which is no edit. Other reasoning in its place is one.
    thoughts = (
        {own.get("reasoning_content") for own in pair} for pair in zip(cached.messages, visible.messages, strict=False)
    )
    is_rethought = any(len(both) == 2 and all(both) for both in thoughts)
    return held != kept or is_rethought or not _have_the_same_setting(cached, visible)


def bare(prompt: Prompt) -> Prompt:
    """Without reasoning and template variables, which not every server reads."""
    messages = [{name: value for name, value in own.items() if name != "reasoning_content"} for own in prompt.messages]
    return Prompt(messages, prompt.tools, {})


def may_go_unread(case: Case) -> bool:
    """Whether the edit lies only in what `bare` leaves out."""
    cached, visible = case.prompt("cached"), case.prompt("visible")
    return is_edit(cached, visible) and not is_edit(bare(cached), bare(visible))


def with_both_names_of_reasoning(messages: Sequence[Json]) -> list[Json]:
    """llama.cpp reads `reasoning_content`, and Ollama only `reasoning`."""
    return [{**own, "reasoning": own["reasoning_content"]} if "reasoning_content" in own else own for own in messages]


def history_of(case: Case) -> Prompt:
    """The cached side, as a request that puts it in a server's cache."""
    return _as_request(case.prompt("cached"))


def agreed_history_of(case: Case) -> Prompt:
    """The history as far as it agrees with the visible side, to the character.

    It leaves a cache that holds nothing stale, and from which the visible prompt parts where it parts from the whole
    history's. So a sound server does the same arithmetic with either.
    """
    cached, visible = (as_sent(case.prompt(side)) for side in ("cached", "visible"))
    pairs = list(zip(cached.messages, visible.messages, strict=False))
    if not _have_the_same_setting(cached, visible):
        # Tools and template variables are mostly written just after the system text.
        pairs = list(takewhile(lambda pair: pair[0]["role"] == "system", pairs))
    messages = []
    for old, new in takewhile(lambda pair: pair[0]["role"] == pair[1]["role"], pairs):
        messages.append(new if old == new else _common_start(old, new))
        if old != new:
            break
    tool_pairs = zip(cached.tools or (), visible.tools or (), strict=False)
    tools = [new for _, new in takewhile(lambda pair: json.dumps(pair[0]) == json.dumps(pair[1]), tool_pairs)]
    return _as_request(Prompt(messages, tools, visible.variables))


def as_sent(prompt: Prompt) -> Prompt:
    """In OpenAI's chat format to the letter, where a call's arguments are JSON text."""
    return prompt.with_messages(
        [
            {field: message[field] for field in _SENT_FIELDS if field in message}
            | ({"tool_calls": list(map(_call_as_sent, message["tool_calls"]))} if "tool_calls" in message else {})
            for message in map(with_arguments_as_text, prompt.messages)
        ]
    )


def _have_the_same_setting(cached: Prompt, visible: Prompt) -> bool:
    # Compared as text, since a template prints a tool's keys in their order.
    return json.dumps(cached.tools or []) == json.dumps(visible.tools or []) and cached.variables == visible.variables


def _common_start(old: Json, new: Json) -> Json:
    """Some servers refuse an empty message, so the placeholder stands for one."""
    start = {"role": new["role"], "content": PLACEHOLDER}
    for field in ("content", "reasoning_content"):
        if length := Prefix.similarity(old.get(field, ""), new.get(field, "")):
            start[field] = new[field][:length]
    return start | {field: new[field] for field in ("name", "tool_call_id") if field in new}


def _as_request(history: Prompt) -> Prompt:
    """Servers disagree on a request that ends in a reply: some continue it, some answer it and some refuse it.

    So a placeholder follows the reply, as a result for each of its tool calls or else as a user turn.
    """
    messages = history.messages
    if messages and awaits_answer(messages[-1]["role"]):
        return history
    results = results_for(messages[-1], PLACEHOLDER) if messages else []
    return history.with_messages([*messages, *(results or [{"role": "user", "content": PLACEHOLDER}])])


def _call_as_sent(call: Json) -> Json:
    function = {key: call["function"][key] for key in ("name", "arguments")}
    named = {"id": call["id"]} if call.get("id") else {}
    return {**named, "type": "function", "function": function}
