"""What a model's chat template does: how it ends a reply, spells an answer and switches thinking."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.checkpoint import Checkpoint
from kvsplice.interventions.models.renderer import SLOT, Message, Renderer, assistant, user
from kvsplice.interventions.models.thinking import ThinkingMode, always_thinks, find_thinking_mode
from kvsplice.interventions.queries import Closing
from kvsplice.interventions.states import Ids

LAYOUTS = ("as-generated", "template")


@dataclass(frozen=True, order=True)
class Turn:
    role: Literal["system", "user", "assistant"]
    content: str


@dataclass(frozen=True, order=True)
class Surroundings:
    """A system prompt, the turns `before` the question, and those `after` the reply, which precede the probe."""

    system: str = ""
    before: tuple[Turn, ...] = ()
    after: tuple[Turn, ...] = ()

    @property
    def messages_before(self) -> list[Message]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *map(asdict, self.before)]

    @property
    def messages_after(self) -> list[Message]:
        return list(map(asdict, self.after))


ALONE = Surroundings()


class Chat(Renderer):
    """A model's chat template, and what is learnt of it from samples.

    `opening`, a reply and `probe_turn` make the one exchange that the engine checks itself on. Any other conversation
    is laid out in `kvsplice/conversation/`.
    """

    def __init__(self, checkpoint: Checkpoint, layout: str = LAYOUTS[0]) -> None:
        if layout not in LAYOUTS:
            raise KvspliceError(f"Unknown layout {layout!r}: use {' or '.join(LAYOUTS)}.")
        super().__init__(checkpoint)
        self.layout = layout
        self.spaced_answers = False
        self.probe_turn = lru_cache(256)(self._probe_turn)
        self.require_working_switch = lru_cache(16)(self._require_working_switch)
        self.answer_token = lru_cache(16)(self._answer_token)
        self.thinking_closing = lru_cache(16)(self._thinking_closing)

    def require_template(self, *, thinking_allowed: bool = False) -> None:
        name = self.checkpoint.name
        if not self.template:
            raise KvspliceError(
                f"{name} has no chat template. Use an instruct model; only arith and operand need none."
            )
        if self.always_thinks and not thinking_allowed:
            raise KvspliceError(f"{name} always thinks before it answers, and the probes need thinking off.")

    @cached_property
    def always_thinks(self) -> bool:
        return bool(self.template) and always_thinks(super().render([user("x")]))

    def render(self, messages: list[Message], *, prompt: bool = True, thinking: bool = False, **options: Any) -> str:
        """The template's text for `messages`. With thinking off, a generation prompt runs on to where answers stand."""
        text = super().render(messages, prompt=prompt, thinking=thinking, **options)
        return text + self.answer_header if prompt and not (thinking and self.thinking_switches) else text

    def encode_reply(self, text: str) -> Ids:
        """A reply as the model would write it after its prompt, with the outer white space that the template keeps."""
        return self.encode_answer_start(self._trimmed(text))

    def encode_answer_start(self, text: str) -> Ids:
        """`text`, exactly as it is, at the start of the model's turn."""
        return self.continuation(self._before_a_reply.rstrip(" "), self._reply_lead + self._controls.guard(text))

    def rival_spellings(self, answer: str) -> tuple[int, int] | None:
        """The template's token for `answer` and its spaced one, where the model may have learnt either.

        SentencePiece puts a space before a text that stands alone, and not after a template's markup. So a
        model that was trained on messages encoded one by one opens its replies with the spaced token.
        """
        prompt = self.render([user("x")])
        bare, spaced = (self.continuation(prompt, lead + answer) for lead in (self._template_lead, " "))
        rivals = bare != spaced == self.encode(answer) and len(bare) == len(spaced) == 1
        return (bare[0], spaced[0]) if rivals else None

    def space_answers(self) -> None:
        """From now on, spell the first token of an answer or a reply with a space before it."""
        self.spaced_answers = True
        self.answer_token.cache_clear()

    def generation_prompt(self, question: str, around: Surroundings = ALONE) -> Ids:
        return self.encode(self.render([*around.messages_before, user(question)]))

    def opening(self, question: str) -> Ids:
        """All that precedes the reply to a lone question."""
        if self.layout == "as-generated":
            return self.generation_prompt(question)
        return self.encode(self._around_reply(question, "x")[0].rstrip(" "))

    @cached_property
    def switches_in_opening(self) -> bool:
        """Whether thinking is switched in the system prompt, which then has to precede the reply too."""
        return self._around_reply("x", "x", True)[0] != self._around_reply("x", "x")[0]

    def with_trace_opened(self, prompt: str) -> str:
        mode = self.thinking_mode
        return (
            prompt + mode.open_tag + mode.line_break if mode and not prompt.rstrip().endswith(mode.open_tag) else prompt
        )

    def _probe_turn(self, probe: str) -> Ids:
        """All that follows that reply: its end-of-turn token, the probe and the generation prompt."""
        return self.continuation("x", self._around_reply("x", probe)[1])

    def _answer_token(self, answer: str) -> int:
        """The token with which the model would open its turn by `answer`."""
        ids = self.continuation(self.render([user("x")]), self._reply_lead + answer)
        if len(ids) != 1:
            raise KvspliceError(f"{self.checkpoint.name} has no single token for the answer {answer!r}.")
        return ids[0]

    @cached_property
    def stops(self) -> Ids:
        """The checkpoint's EOS ids, and the tokens with which the template ends a reply: an earlier one or the last."""
        closing: Ids = ()
        if self.template:
            after_last = self.render([user("x"), assistant(SLOT)], prompt=False).partition(SLOT)[2]
            closing = self.probe_turn("x")[:1] + self.continuation("x", after_last)[:1]
        special = [token for token in closing if token in self._tokenizer.added_tokens_decoder]
        return tuple(sorted({*self.checkpoint.eos_ids, *(t for t in special if self.decode((t,)).strip())}))

    @cached_property
    def thinking_mode(self) -> ThinkingMode | None:
        return find_thinking_mode(self)

    def _thinking_closing(self, candidates: Ids) -> Closing:
        assert self.thinking_mode is not None
        return self.thinking_mode.closing(self, candidates)

    def _require_working_switch(self, thinking: bool, system: str) -> None:
        """A system prompt can take the place of the one that asks for a trace, or force a trace."""
        if not (system and self.thinking_mode):
            return
        messages = [{"role": "system", "content": system}, user(SLOT)]
        on, off = (self.render(messages, thinking=setting) for setting in (True, False))
        forced_on = off.partition(SLOT)[2] != self.render([user(SLOT)]).partition(SLOT)[2]
        if forced_on or (thinking and on == off):
            raise KvspliceError(
                f"Under this system prompt, the chat template of {self.checkpoint.name} no longer switches thinking "
                f"{'off' if forced_on else 'on'}. Change the system prompt, or leave it out."
            )

    @cached_property
    def answer_header(self) -> str:
        """What the template writes between its generation prompt and a reply, such as the name of a channel."""
        opened = super().render([user(SLOT)]).partition(SLOT)[2]
        try:
            parts = super().render([user(SLOT), assistant(SLOT), user("x")]).split(SLOT)
        except KvspliceError:  # It is raised again where a reply is needed.
            return ""
        return parts[1].removeprefix(opened).rstrip(" ") if len(parts) == 3 and parts[1].startswith(opened) else ""

    @cached_property
    def answer_header_ids(self) -> Ids:
        return self.continuation("x", self.answer_header) if self.answer_header else ()

    def _trimmed(self, reply: str) -> str:
        """`reply` with only as much of the white space around it as the template keeps."""
        core = reply.strip()
        if core == reply:
            return reply
        lead, _, trail = reply.partition(core) if core else (reply, "", "")
        before, after = self._around_reply("x", "x")
        shown = self.render([user("x"), assistant(f"{lead}x{trail}"), user("x")])
        kept = shown.removeprefix(before).removesuffix(after)
        return kept.replace("x", core) if kept.strip() == "x" else reply

    @property
    def _reply_lead(self) -> str:
        return " " if self.spaced_answers else self._template_lead

    @cached_property
    def _template_lead(self) -> str:
        """The space that some templates put before a reply, and that the model writes itself."""
        return " " if self._before_a_reply.endswith(" ") else ""

    @cached_property
    def _before_a_reply(self) -> str:
        return self._around_reply("x", "x")[0]

    def _around_reply(self, question: str, probe: str, thinking: bool = False) -> tuple[str, str]:
        parts = self.render([user(question), assistant(SLOT), user(probe)], thinking=thinking).split(SLOT)
        if len(parts) != 2:
            raise KvspliceError(f"The chat template of {self.checkpoint.name} does not show a reply exactly once.")
        return parts[0], parts[1]
