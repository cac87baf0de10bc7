"""From messages to token ids and back, through a model's own chat template and tokenizer."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from functools import cache, cached_property, lru_cache, partial
from typing import Any

from kvsplice.interventions.errors import KvspliceError, first_line
from kvsplice.interventions.models.checkpoint import Checkpoint
from kvsplice.interventions.models.control_tokens import PLACEHOLDER, ControlTokens, break_up
from kvsplice.interventions.states import Ids

PINNED_DATE = date(2024, 7, 26)
SLOT = f"x{PLACEHOLDER}x"

Message = dict[str, Any]


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def calling(*calls: tuple[str, Any], **fields: Any) -> Message:
    """A reply that makes each (name, arguments) call. Some templates insist on ids of nine letters."""
    functions = ({"name": name, "arguments": arguments} for name, arguments in calls)
    made = [{"id": f"callidnr{i}", "type": "function", "function": function} for i, function in enumerate(functions)]
    return {**assistant(""), "tool_calls": made, **fields}


def results_for(reply: Message, text: str) -> list[Message]:
    """A tool's result for each of the reply's calls."""
    return [
        {"role": "tool", "content": text, **({"tool_call_id": call["id"]} if call.get("id") else {})}
        for call in reply.get("tool_calls", [])
    ]


@cache
def _pinned_clock() -> str:
    """A macro that shadows `strftime_now`. Newer transformers releases turn a passed function into text."""
    fields = {f"%{code}": PINNED_DATE.strftime(f"%{code}") for code in "aAbBdDeFHIjmMpSTyYzZ"}
    fields |= {"%-d": str(PINNED_DATE.day), "%-m": str(PINNED_DATE.month)}
    filters = "".join(f"|replace({code!r}, {text!r})" for code, text in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro +%}"


class Renderer:
    """A model's chat template and tokenizer.

    `template` is the chat template's source, and is empty for a base model.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._tokenizer = checkpoint.tokenizer
        self.template: str = self._tokenizer.get_chat_template() if self._tokenizer.chat_template else ""
        self._controls = ControlTokens(self._tokenizer, self.template)
        self._piece = lru_cache(2**16)(self._decode_piece)

    def render(self, messages: list[Message], *, prompt: bool = True, thinking: bool = False, tools: Any = None) -> str:
        """The template's text for `messages`, to be passed to `encode`."""
        return self._render(messages, prompt, tools, dict.fromkeys(self.thinking_switches, thinking))

    def render_request(
        self, messages: list[Message], tools: Any, variables: dict[str, Any], *, prompt: bool, as_served: bool = True
    ) -> str:
        """The template's text for messages that may hold tool calls. Thinking is off unless `variables` switch it on.

        With `as_served`, tool and reasoning tags inside text become tokens, as they do on a server. Turn boundaries
        inside text always stay text.
        """
        variables = dict.fromkeys(self.thinking_switches, False) | variables
        if any("tool_calls" in message for message in messages) and self._takes_arguments_as_text:
            messages = list(map(with_arguments_as_text, messages))
        if not as_served:
            return self._render(messages, prompt, tools, variables)
        return self._apply(_guarded(messages, self.guarded), _guarded(tools, self.guarded), prompt, variables)

    def guarded(self, text: str) -> str:
        """A message's text, marked so that turn boundaries in it stay text."""
        return break_up(self._turn_boundaries, text)

    def written_after(self, reply: Message, *, thinking: bool = False) -> str | None:
        """What the template writes for `reply`, from the end of the question before it. None if it refuses."""
        try:
            switches = dict.fromkeys(self.thinking_switches, thinking)
            return self.render_request([user(SLOT), reply], None, switches, prompt=False).partition(SLOT)[2]
        except KvspliceError:
            return None

    def has_control_token(self, text: str) -> bool:
        return self._controls.any_in(text)

    @cached_property
    def thinking_switches(self) -> tuple[str, ...]:
        """The template's variables that are named for thinking, and that change the prompt when they are set."""

        def changes_the_prompt(name: str) -> bool:
            try:
                on, off = (self._render([user("x")], True, None, {name: value}) for value in (True, False))
            except KvspliceError:
                return False
            # A variable that is printed is a level, such as an effort, and no switch.
            return on != off and on.replace("True", "False").replace("true", "false") != off

        names = set(re.findall(r"\b\w*(?:think|reasoning)\w*", self.template, re.ASCII))
        return tuple(filter(changes_the_prompt, sorted(names)))

    def encode(self, rendered: str) -> Ids:
        return self._controls.encode(rendered)

    def guarded_text(self, text: str) -> str:
        """Marked so that every control string in it stays text."""
        return self._controls.guard(text)

    def encode_text(self, text: str) -> Ids:
        """Text outside any template, with control strings left as text."""
        return self.encode(self.guarded_text(text))

    def encode_document(self, text: str) -> Ids:
        """The start of a raw document, with the BOS that this tokenizer adds."""
        return tuple(self._tokenizer.encode(text))

    def decode(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def pieces(self, ids: Ids) -> list[str]:
        """Each token's text. A character that spans several tokens goes to the last of them."""
        pieces, start = [], 0
        for end in range(1, len(ids) + 1):
            text = self._piece(ids[start:end], start > 0)
            unfinished = text.endswith("\ufffd") and end - start < 4 and end < len(ids)
            pieces.append("" if unfinished else text)
            start = start if unfinished else end
        return pieces

    def _decode_piece(self, ids: Ids, follows_text: bool) -> str:
        """SentencePiece drops the space before a text's first token, so a later one is decoded after another."""
        lead = self.encode("x") if follows_text else ()
        return self.decode(lead + ids).removeprefix(self.decode(lead))

    def continuation(self, before: str, text: str) -> Ids:
        """`text` as tokenised in context, where some tokenizers treat a text's start specially."""
        head, whole = self.encode(before), self.encode(before + text)
        return whole[len(head) :] if whole[: len(head)] == head else self.encode(text)

    def tokens_ending_in(self, text: str) -> Ids:
        return tuple(token for token, spelling in enumerate(self.spellings) if spelling.endswith(text))

    @cached_property
    def spellings(self) -> list[str]:
        """Each token's text, by id."""
        tokens = [[token] for token in range(len(self._tokenizer))]
        return list(self._tokenizer.batch_decode(tokens, clean_up_tokenization_spaces=False))

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Most templates take a call's arguments as an object. Some fail on one, or print it as Python would."""
        arguments = {"key": "value"}

        def shows_as_json(given: Any) -> bool | None:
            try:
                text = self._apply([user("x"), calling(("f", given))], None, False, {})
            except KvspliceError:
                return None
            return None if str(arguments) in text else json.dumps(arguments) in text

        return shows_as_json(arguments) is None and bool(shows_as_json(json.dumps(arguments)))

    @cached_property
    def _turn_boundaries(self) -> re.Pattern[str]:
        exchange = [user("x"), assistant("x"), user("x")]
        framing = self.render(exchange) + self.decode((*self.encode_document(""), *self.checkpoint.eos_ids))
        with suppress(KvspliceError):
            framing += self.render([{"role": "system", "content": "x"}, *exchange])
        return self._controls.turn_boundaries(framing)

    def _render(self, messages: list[Message], prompt: bool, tools: Any, variables: dict[str, Any]) -> str:
        guard = self._controls.guard
        guarded = [_guarded(message, partial(guard, assistant=message["role"] == "assistant")) for message in messages]
        return self._apply(guarded, _guarded(tools, guard), prompt, variables)

    def _apply(self, messages: list[Message], tools: Any, prompt: bool, variables: dict[str, Any]) -> str:
        from jinja2 import TemplateError

        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages,
                    tools=tools,
                    chat_template=_pinned_clock() + self._tokenizer.get_chat_template(tools=tools),
                    tokenize=False,
                    add_generation_prompt=prompt,
                    **{"date_string": PINNED_DATE.strftime("%d %b %Y"), **variables},
                )
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise KvspliceError(f"The model's chat template rejects these messages: {first_line(error)}") from None


def with_arguments_as_text(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"].get("arguments", {})
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": text}}

    return {**message, "tool_calls": list(map(as_text, message["tool_calls"]))} if "tool_calls" in message else message


def _guarded(value: Any, guard: Callable[[str], str]) -> Any:
    """A JSON value with `guard` applied to all its text."""
    if isinstance(value, dict):
        return {_guarded(key, guard): _guarded(inner, guard) for key, inner in value.items()}
    if isinstance(value, list):
        return [_guarded(inner, guard) for inner in value]
    return guard(value) if isinstance(value, str) and value != SLOT else value
