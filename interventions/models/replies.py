"""What a model wrote, taken apart into its reasoning, its answer and its tool calls, as its checkpoint says."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvsplice.interventions.models.call_syntax import Call, CallSyntax, learn_call_syntax
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.renderer import SLOT, Message, Renderer, assistant, user
from kvsplice.interventions.models.thinking import find_trace_tags
from kvsplice.interventions.states import Ids

Tools = list[dict[str, Any]] | None


@dataclass(frozen=True)
class Said:
    """A reply without its reasoning."""

    answer: str
    calls: tuple[Call, ...] = ()
    readable: bool = True
    """False if it does not keep to the checkpoint's format. `answer` then holds all that could not be read."""


class ReplyFormat:
    """The tokenizer's `response_template` reads replies, or else the chat template is read backwards."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self.trace_tags = find_trace_tags(chat)

    @cached_property
    def stops(self) -> Ids:
        """The tokens that end a whole reply. One that also ends its reasoning does not."""
        inside = {*self._chat.encode(self.trace_tags[1])} - {*self._chat.checkpoint.eos_ids} if self.trace_tags else ()
        return tuple(token for token in self._chat.stops if token not in inside)

    @cached_property
    def call_syntax(self) -> CallSyntax | None:
        return learn_call_syntax(self._as_written)

    def is_in_trace(self, prompt: str) -> bool:
        """Whether `prompt` ends by opening a trace."""
        return bool(self.trace_tags and prompt.rstrip().endswith(self.trace_tags[0]))

    def read(self, text: str, prompt: str, tools: Tools = None) -> Said:
        """`text` is what the model wrote after `prompt`, without its stop token."""
        if getattr(self._chat.checkpoint.tokenizer, "response_template", None):
            said = self._by_response_template(text, prompt, tools)
        else:
            said = self._by_chat_template(text, prompt, tools)
        if said is None or self._chat.has_control_token(said.answer):
            return Said(self._after_trace(text, prompt).strip(), readable=False)
        return said

    def _by_response_template(self, text: str, prompt: str, tools: Tools) -> Said | None:
        try:
            message = self._chat.checkpoint.tokenizer.parse_response(text, prefix=prompt, tools=tools)
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = tuple(Call(function["name"], function.get("arguments", {})) for function in functions)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None
        answer = message.get("content") or ""
        # The parser passes over what none of its fields match.
        return Said(answer.strip(), calls) if isinstance(answer, str) and (answer.strip() or calls) else None

    def _by_chat_template(self, text: str, prompt: str, tools: Tools) -> Said | None:
        def is_text(name: str, key: str) -> bool:
            functions = (tool.get("function", tool) for tool in tools or ())
            schemas = ((f.get("parameters") or {}).get("properties") or {} for f in functions if f.get("name") == name)
            return any(
                isinstance(field := schema.get(key), dict) and field.get("type") == "string" for schema in schemas
            )

        # Where answers and calls are addressed alike, an answer's lead would pass for the start of a call.
        text = self._after_trace(text, prompt).lstrip().removeprefix(self._wrappings[0][0])
        if not (parts := self.call_syntax.read(text, is_text) if self.call_syntax else (text, [])):
            return None
        answer = parts[0].strip()
        for lead, trail in self._wrappings:
            answer = answer.removeprefix(lead).removesuffix(trail).strip()
        return Said(answer, tuple(parts[1]))

    def _after_trace(self, text: str, prompt: str = "") -> str:
        """Nothing, if the trace has not ended."""
        if self.trace_tags and (self.is_in_trace(prompt) or text.lstrip().startswith(self.trace_tags)):
            return text.partition(self.trace_tags[1])[2]
        return text

    @cached_property
    def _wrappings(self) -> list[tuple[str, str]]:
        """What may stand before and after an answer: the template's own, and the tags that its prompt asks for."""
        lead, _, trail = self._as_written(assistant("Zanswer")).partition("Zanswer")
        asked = self._chat.thinking_mode.answer_opening.strip() if self._chat.thinking_mode else ""
        return [(lead.strip(), trail.strip()), (asked, re.sub(r"^\W", r"\g<0>/", asked))]

    def _as_written(self, reply: Message) -> str:
        """From the end of the generation prompt, or of any trace, to the stop token."""
        text = self._chat.written_after(reply) or ""
        prompt = Renderer.render(self._chat, [user(SLOT)]).partition(SLOT)[2]
        if self.trace_tags:
            prompt = re.split("|".join(map(re.escape, self.trace_tags)), prompt)[0]
        text = text.removeprefix(prompt.rstrip())
        if self.trace_tags:
            # A template may write an empty trace, or only its closing tag.
            text = re.sub(r"\A\s*(?:{}\s*)?{}".format(*map(re.escape, self.trace_tags)), "", text)
        stops = "|".join(re.escape(self._chat.decode((token,))) for token in self.stops)
        return re.split(stops, text)[0] if stops else text
