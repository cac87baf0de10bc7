"""Prompted reasoning that has to come before the answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.measurement import Reading
from kvsplice.beds.core.probes import ANSWER_TOKENS, THINKING, Choice, Posed, choice_fields, text_fields
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.tokens import tokens_of
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.queries import Closing, Generate, Generation

TRACE_TOKENS = 128


@dataclass(frozen=True, kw_only=True)
class Reasoned(Choice):
    """The model's turn is begun with `opening`, so that it cannot answer first, and is ended with `conclusion`.

    The answer is scored right after that, in the trace's own turn.
    """

    instruction: str
    opening: str
    conclusion: str
    phase: ClassVar[str] = THINKING

    def pose(self, chat: Chat, item: Item, cell: Cell, order: int | None) -> Posed:
        tokens, prompt = tokens_of(item, chat), self.prompt(self.filled(chat, item, cell), order, self.instruction)
        state = cell.state(tokens, tokens.probe_turn(prompt) + tokens.answer(self.opening))
        names = ANSWER_TOKENS[self.readout]
        conclusion = self.conclusion.format(*names)
        answers = [chat.continuation(conclusion, f" {name}") for name in (names[::-1] if order else names)]
        if any(len(answer) != 1 for answer in answers):
            raise KvspliceError(f"{chat.checkpoint.name} has no single token for {' or '.join(names)} after a space.")
        ending = chat.continuation("x", conclusion)
        # No token follows a stop, so the conclusion's first token never ends a trace early.
        closing = Closing(ending, ending, sum(answers, ()), only_after=chat.stops)

        def read(trace: Generation) -> Reading:
            written = text_fields(chat, trace)
            whole: Reading = {"text": self.opening + written["text"], "route": "prompted"}
            return choice_fields(trace.log_probs) | written | whole

        return Posed(prompt, Generate(state, TRACE_TOKENS, chat.stops, closing), read)
