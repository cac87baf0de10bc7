"""Token layout: how a model's chat template surrounds a question, a reply and a probe."""

from __future__ import annotations

from datetime import date
from functools import cache, cached_property, lru_cache
from typing import Any

from interventions.checkpoint import Checkpoint
from interventions.errors import KvspliceError, first_line
from interventions.shield import PLACEHOLDER, Shield
from interventions.states import Ids

LAYOUTS = ("as-generated", "template")
PINNED_DATE = date(2024, 7, 26)
SLOT = f"x{PLACEHOLDER}x"
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

Message = dict[str, Any]


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


@cache
def _pinned_clock() -> str:
    """A macro that shadows `strftime_now`. Newer transformers releases turn a passed function into text."""
    fields = {f"%{code}": PINNED_DATE.strftime(f"%{code}") for code in "aAbBdDeFHIjmMpSTyYzZ"}
    fields |= {"%-d": str(PINNED_DATE.day), "%-m": str(PINNED_DATE.month)}
    filters = "".join(f"|replace({code!r}, {text!r})" for code, text in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro +%}"


class Chat:
    """Sequences are built from ids: opening + reply + probe turn. A reply is never re-encoded."""

    def __init__(self, checkpoint: Checkpoint, layout: str = LAYOUTS[0]) -> None:
        if layout not in LAYOUTS:
            raise KvspliceError(f"Unknown layout {layout!r}: use {' or '.join(LAYOUTS)}.")
        self.checkpoint = checkpoint
        self.layout = layout
        self._tokenizer = checkpoint.tokenizer
        self.template: str = self._tokenizer.get_chat_template() if self._tokenizer.chat_template else ""
        self._shield = Shield(self._tokenizer, self.template)
        self.opening = lru_cache(256)(self._opening)
        self.probe_turn = lru_cache(256)(self._probe_turn)
        self.answer_token = lru_cache(16)(self._answer_token)

    def require_template(self) -> None:
        name = self.checkpoint.name
        if not self.template:
            raise KvspliceError(f"{name} has no chat template. Use an instruct model; only `bed arith` needs none.")
        if self.render([user("x")]).rstrip().endswith(THINK_OPEN):
            raise KvspliceError(f"{name} always thinks before it answers, and the probes need thinking off.")

    def render(self, messages: list[Message], *, prompt: bool = True, thinking: bool = False, tools: Any = None) -> str:
        """The template's text for `messages`, to be passed to `encode`."""
        from jinja2 import TemplateError

        try:
            return str(
                self._tokenizer.apply_chat_template(
                    [self._guarded(message, message["role"] == "assistant") for message in messages],
                    tools=self._guarded(tools),
                    chat_template=_pinned_clock() + self._tokenizer.get_chat_template(tools=tools),
                    tokenize=False,
                    add_generation_prompt=prompt,
                    enable_thinking=thinking,
                    date_string=PINNED_DATE.strftime("%d %b %Y"),
                )
            )
        except (TemplateError, TypeError) as error:
            raise KvspliceError(f"The model's chat template rejects these messages: {first_line(error)}") from None

    def encode(self, rendered: str) -> Ids:
        return self._shield.encode(rendered)

    def encode_text(self, text: str) -> Ids:
        """Text outside any template, with control strings left as text."""
        return self.encode(self._shield.guard(text))

    def encode_document(self, text: str) -> Ids:
        """The start of a raw document, with the BOS that this tokenizer adds."""
        return tuple(self._tokenizer.encode(text))

    def encode_reply(self, text: str) -> Ids:
        """A reply that the model did not generate, as the template would spell it."""
        before, _ = self._around_reply("x", "x")
        return self._continuation(before.rstrip(" "), self._reply_lead + self._shield.guard(text))

    def decode(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def pieces(self, ids: Ids) -> list[str]:
        """Each token's text. A character that spans several tokens goes to the last of them."""
        pieces, start = [], 0
        for end in range(1, len(ids) + 1):
            text = self.decode(ids[start:end])
            unfinished = text.endswith("\ufffd") and end - start < 4 and end < len(ids)
            pieces.append("" if unfinished else text)
            start = start if unfinished else end
        return pieces

    def generation_prompt(self, question: str) -> Ids:
        return self.encode(self.render([user(question)]))

    def _opening(self, question: str, thinking: bool = False) -> Ids:
        """All that precedes the reply."""
        # Some templates switch thinking in the system prompt, which then has to precede the reply too.
        switched = thinking and self._around_reply("x", "x", True)[0] != self._around_reply("x", "x")[0]
        if self.layout == "as-generated" and not switched:
            return self.generation_prompt(question)
        return self.encode(self._around_reply(question, "x", switched)[0].rstrip(" "))

    def _probe_turn(self, probe: str, thinking: bool = False) -> Ids:
        """All that follows the reply: its end-of-turn token, the probe and the generation prompt."""
        after = self._around_reply("x", probe, thinking)[1]
        if thinking and not after.rstrip().endswith(THINK_OPEN):
            after += THINK_OPEN + "\n"
        return self._continuation("x", after)

    def _answer_token(self, answer: str) -> int:
        """The token with which the model would open its turn by `answer`."""
        ids = self._continuation(self.render([user("x")]), self._reply_lead + answer)
        if len(ids) != 1:
            raise KvspliceError(f"{self.checkpoint.name} has no single token for the answer {answer!r}.")
        return ids[0]

    @cached_property
    def stops(self) -> Ids:
        """The checkpoint's EOS ids, and the template's own end-of-turn token."""
        closing = self.probe_turn("x")[:1] if self.template else ()
        special = [token for token in closing if token in self._tokenizer.added_tokens_decoder]
        return tuple(sorted({*self.checkpoint.eos_ids, *(t for t in special if self.decode((t,)).strip())}))

    @cached_property
    def has_thinking_mode(self) -> bool:
        switchable = self.render([user("x")], thinking=True) != self.render([user("x")])
        return switchable and len(self.encode(THINK_CLOSE)) == 1

    def thinking_closings(self) -> tuple[Ids, Ids]:
        """What follows a trace that the model ended itself, and one that is cut off."""
        closing = THINK_CLOSE + self.render([user("x")]).rpartition(THINK_CLOSE)[2]
        return self._continuation("x", closing), self._continuation("x", "\n" + closing)

    @cached_property
    def _reply_lead(self) -> str:
        """The space that some templates put before a reply, and that the model writes itself."""
        return " " if self._around_reply("x", "x")[0].endswith(" ") else ""

    def _around_reply(self, question: str, probe: str, thinking: bool = False) -> tuple[str, str]:
        parts = self.render([user(question), assistant(SLOT), user(probe)], thinking=thinking).split(SLOT)
        if len(parts) != 2:
            raise KvspliceError(f"The chat template of {self.checkpoint.name} does not show a reply exactly once.")
        return parts[0], parts[1]

    def _continuation(self, before: str, text: str) -> Ids:
        """`text` as tokenised in context, where some tokenizers treat a text's start specially."""
        head, whole = self.encode(before), self.encode(before + text)
        return whole[len(head) :] if whole[: len(head)] == head else self.encode(text)

    def _guarded(self, value: Any, by_assistant: bool = False) -> Any:
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(inner, by_assistant) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._guarded(inner, by_assistant) for inner in value]
        if isinstance(value, str) and value != SLOT:
            return self._shield.guard(value, assistant=by_assistant)
        return value
