"""Kinds of probe: how each is put to a state, and what is stored of its answer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from string import ascii_uppercase
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.measurement import AnswerFields, Key
from kvsplice.beds.items.item import Item, tokens_of
from kvsplice.beds.items.text import PLACEHOLDER, fill
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat, Turn
from kvsplice.interventions.queries import Closing, Generate, Generation, Query, Sampler, Score, choice
from kvsplice.interventions.states import Ids, State

THINKING_TOKENS = 256
COPY_MARGIN = 8
"""How many tokens a copy has to spare, for quotes and words that lead up to it."""
# Traces are measured last and apart: they are long, and decode best among their own kind.
PROBES, THINKING = PHASES = ("probes", "thinking")
PLACEHOLDERS = (
    *("visible", "original", "edited", "donor", "reply"),
    *("visible_answer", "original_answer", "edited_answer", "donor_answer"),
)
ANSWER_TOKENS = {"letters": ("A", "B"), "words": ("Yes", "No")}
_INSTRUCTION = {"letters": "Answer with A or B.", "words": "Answer Yes or No."}
_REASON_FIRST = "Think step by step before you answer."
_FILLER = "The day was calm and the air was still, and time went by at its usual pace, and then "

TRACE_TOKENS = 128
# A shorter copy saves no decoding step, since some other answer in its batch takes as many.
_SHORTEST_DRAFT = 20


class Posed(NamedTuple):
    """A probe that is ready for the engine.

    `read` turns the engine's answer to `query` into a measurement's fields.
    """

    prompt: str
    query: Query
    read: Callable[[Any], AnswerFields]


@dataclass(frozen=True)
class Probe:
    """A question about the conversation. `text` may hold any of `PLACEHOLDERS` in braces."""

    name: str
    text: str
    phase: ClassVar[str] = PROBES

    @property
    def orders(self) -> tuple[int | None, ...]:
        return (None,)

    @property
    def templates(self) -> tuple[str, ...]:
        """Each text in which placeholders are filled."""
        return (self.text,)

    def keys(self, item: Item, cell: Cell) -> list[Key]:
        """The measurements to make. There are none if the item lacks something that the cell or the probe needs."""
        needed = _item_placeholders(self.templates)
        if not cell.applies_to(item) or (needed and not all(placeholders(item, cell)[name] for name in needed)):
            return []
        return [Key(item.item, cell.name, self.name, order) for order in self.orders]

    def read_as(self, readout: str) -> Probe:
        """This probe's variant for `readout`."""
        return self

    def pose(self, chat: Chat, item: Item, cell: Cell, order: int | None) -> Posed:
        raise NotImplementedError

    def filled(self, chat: Chat, item: Item, cell: Cell) -> str:
        return fill(self.text, placeholders(item, cell))


def choice_prompt(text: str, options: Sequence[str], readout: str, instruction: str | None = None) -> str:
    """A forced choice's turn. Read as letters, it lists the options in this order."""
    if readout != "letters":
        return f"{text} {instruction or _INSTRUCTION[readout]}"
    letters = ascii_uppercase[: len(options)]
    listed = " ".join(f"{letter}) {option}" for letter, option in zip(letters, options, strict=True))
    usual = f"Answer with {', '.join(letters[:-1])} or {letters[-1]}."
    return f"{text} {listed}. {instruction or usual}"


@dataclass(frozen=True)
class Choice(Probe):
    """A forced choice, scored for the first of `options`. `words` is its yes/no wording, if `text` is not."""

    options: tuple[str, str] = ("yes", "no")
    words: str | None = None
    readout: str = "letters"
    conclusions: str = field(default="", compare=False)
    """A pattern for the phrases with which a trace decides, in groups named `first` and `second` for the options."""

    @property
    def orders(self) -> tuple[int | None, ...]:
        return (0, 1) if self.readout == "letters" else (0,)

    def read_as(self, readout: str) -> Choice:
        if readout != "words" or self.readout == "words":
            return self
        return replace(self, name=f"{self.name}_words", text=self.words or self.text, readout="words")

    def prompt(self, text: str, order: int | None, instruction: str | None = None) -> str:
        """The probe turn: `text`, the options in this order, and how to answer."""
        return choice_prompt(text, self.options[::-1] if order else self.options, self.readout, instruction)

    def continuations(self, chat: Chat, order: int | None) -> tuple[Ids, ...]:
        """The first option's token, then the other's."""
        tokens = tuple((chat.answer_token(answer),) for answer in ANSWER_TOKENS[self.readout])
        return tokens[::-1] if order else tokens

    def pose(self, chat: Chat, item: Item, cell: Cell, order: int | None) -> Posed:
        prompt = self.prompt(self.filled(chat, item, cell), order)
        return Posed(prompt, Score(_state(chat, item, cell, prompt), self.continuations(chat, order)), choice_fields)


@dataclass(frozen=True)
class Padded(Choice):
    """A choice that opens with neutral filler, as many tokens long as the opening `like`."""

    like: str = ""

    def filled(self, chat: Chat, item: Item, cell: Cell) -> str:
        rest = super().filled(chat, item, cell)
        return _padded(chat, rest, len(chat.encode_text(f"{fill(self.like, placeholders(item, cell))} {rest}")))


@dataclass(frozen=True)
class Distant(Choice):
    """A choice that is put after some more exchanges, which are encoded on top of the spliced cache."""

    between: tuple[Turn, ...] = ()

    def pose(self, chat: Chat, item: Item, cell: Cell, order: int | None) -> Posed:
        around = replace(item.around, after=item.around.after + self.between)
        return super().pose(chat, replace(item, around=around), cell, order)


@dataclass(frozen=True)
class Thinking(Choice):
    """A choice read after a greedy trace: in the model's thinking mode, or else in a prompted turn."""

    phase: ClassVar[str] = THINKING

    def pose(self, chat: Chat, item: Item, cell: Cell, order: int | None) -> Posed:
        native, candidates = chat.thinking_mode is not None, sum(self.continuations(chat, order), ())
        prompt = self.prompt(self.filled(chat, item, cell), order, None if native else _REASON_FIRST)
        state = _state(chat, item, cell, prompt, thinking=native)
        ask_again = chat.probe_turn(_INSTRUCTION[self.readout])
        closing = chat.thinking_closing(candidates) if native else Closing(ask_again, ask_again, candidates)

        def read(trace: Generation) -> AnswerFields:
            route: AnswerFields = {"route": "native" if native else "prompted"}
            return choice_fields(trace.log_probs) | text_fields(chat, trace) | route

        return Posed(prompt, Generate(state, THINKING_TOKENS, chat.stops, closing), read)


@dataclass(frozen=True)
class Answers(Probe):
    """Two answers that are scored as the model would write them, without being shown. They may hold placeholders.

    Where one is the start of the other, as 1 is of 12, it would win by construction. Both are then scored to the end
    of the turn, and stored under a name of their own.
    """

    options: tuple[str, str]

    @property
    def orders(self) -> tuple[int | None, ...]:
        return (0,)

    @property
    def templates(self) -> tuple[str, ...]:
        return (self.text, *self.options)

    def keys(self, item: Item, cell: Cell) -> list[Key]:
        first, second = self.filled_options(item, cell)
        name = f"{self.name}_ended" if _overlap(first, second) else self.name
        return [key._replace(probe=name) for key in super().keys(item, cell) if first != second]

    def pose(self, chat: Chat, item: Item, cell: Cell, order: int | None) -> Posed:
        prompt, tokens, options = self.filled(chat, item, cell), tokens_of(item, chat), self.filled_options(item, cell)
        state = _state(chat, item, cell, prompt)
        if not _overlap(*options):
            return Posed(prompt, Score(state, tuple(map(tokens.answer, options))), choice_fields)
        # A full stop is allowed for, unless it is what tells the two apart.
        endings = ("",) if len({option.rstrip(".") for option in options}) == 1 else ("", ".")
        turns = [(*tokens.answer(option + end), stop) for option in options for end in endings for stop in tokens.stops]

        def read(log_probs: tuple[float, ...]) -> AnswerFields:
            return choice_fields(tuple(np.logaddexp.reduce(np.reshape(log_probs, (2, -1)), axis=1).tolist()))

        return Posed(prompt, Score(state, tuple(turns)), read)

    def filled_options(self, item: Item, cell: Cell) -> list[str]:
        return [fill(option, placeholders(item, cell)) for option in self.options]


@dataclass(frozen=True)
class Greedy(Probe):
    """A greedy answer, which the bed reads in a way of its own."""

    max_tokens: int = 32

    def cap(self, chat: Chat, item: Item) -> int:
        return self.max_tokens

    def draft(self, chat: Chat, item: Item, cell: Cell) -> Ids:
        return ()

    def sampler(self, item: Item, cell: Cell, order: int | None) -> Sampler | None:
        return None

    def pose(self, chat: Chat, item: Item, cell: Cell, order: int | None) -> Posed:
        prompt, stops = self.filled(chat, item, cell), tokens_of(item, chat).stops
        state, draft = _state(chat, item, cell, prompt), self.draft(chat, item, cell)
        query = Generate(state, self.cap(chat, item), stops, sampler=self.sampler(item, cell, order), draft=draft)
        return Posed(prompt, query, lambda answer: text_fields(chat, answer))


@dataclass(frozen=True)
class FreeText(Greedy):
    """A greedy answer that is classed by the question that it copies, or with `rewording` by the one that it means.

    With `room_for`, the cap grows where a copy of the item's longest question, or of its reply, would not fit.
    With a `temperature` it is sampled instead, once for each of `seeds`, whose number stands in a row's `order`.
    """

    rewording: bool = field(default=False, compare=False)
    room_for: Literal["question", "reply"] | None = field(default="question", compare=False)
    temperature: float = 0.0
    seeds: int = 1

    @property
    def orders(self) -> tuple[int | None, ...]:
        return tuple(range(self.seeds)) if self.temperature else (None,)

    def sampler(self, item: Item, cell: Cell, order: int | None) -> Sampler | None:
        """Every answer has noise of its own, which does not change with the code of a cell."""
        noise = (item.item, item.question, cell.name.partition("@")[0], self.text, order)
        return Sampler(self.temperature, repr(noise)) if self.temperature else None

    def cap(self, chat: Chat, item: Item) -> int:
        if self.room_for is None:
            return self.max_tokens
        questions = (item.question, item.edited_question, item.donor_question, item.paraphrase)
        longest = len(item.reply_ids) if self.room_for == "reply" else max(len(chat.encode_text(q)) for q in questions)
        # In whole multiples, since only rows with the same cap are decoded together.
        return self.max_tokens * math.ceil((longest + COPY_MARGIN) / self.max_tokens)

    def draft(self, chat: Chat, item: Item, cell: Cell) -> Ids:
        """A copy of what the transcript shows, if that is long."""
        if self.room_for is None or self.temperature:
            return ()
        shown = item.reply_ids if self.room_for == "reply" else chat.encode_text(item.wording(cell.visible))
        return shown if len(shown) >= _SHORTEST_DRAFT else ()


def choice_fields(log_probs: tuple[float, ...]) -> AnswerFields:
    log_odds, mass = choice(log_probs)
    return {"log_odds": log_odds, "mass": mass}


def text_fields(chat: Chat, answer: Generation) -> AnswerFields:
    return {"text": chat.decode(answer.ids), "token_ids": list(answer.ids), "truncated": answer.truncated}


def placeholders(item: Item, cell: Cell) -> dict[str, str]:
    roles = {"visible": cell.visible, "original": "original", "edited": "edited", "donor": "donor"}
    questions = {name: item.wording(role) for name, role in roles.items()}
    answers = {f"{name}_answer": item.answer_to(role) for name, role in roles.items()}
    return {**questions, **answers, "reply": item.reply}


def _overlap(first: str, second: str) -> bool:
    return first.startswith(second) or second.startswith(first)


def _state(chat: Chat, item: Item, cell: Cell, prompt: str, *, thinking: bool = False) -> State:
    return cell.probed(tokens_of(cell.as_shown(item), chat, thinking), prompt)


@lru_cache(256)
def _item_placeholders(templates: tuple[str, ...]) -> frozenset[str]:
    """Those that an item may lack. A reply may be empty, but is never missing."""
    return frozenset(PLACEHOLDER.findall(" ".join(templates))) & {*PLACEHOLDERS} - {"reply"}


@lru_cache(256)
def _padded(chat: Chat, rest: str, length: int) -> str:
    extra = length - len(chat.encode_text(rest))
    filler = chat.encode_text(_FILLER + _FILLER.lower() * (extra // 10))
    texts = (f"{chat.decode(filler[:count]).strip(' ,')}. {rest}" for count in range(max(1, extra - 4), extra + 4))
    return min(texts, key=lambda text: abs(len(chat.encode_text(text)) - length))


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

        def read(trace: Generation) -> AnswerFields:
            written = text_fields(chat, trace)
            whole: AnswerFields = {"text": self.opening + written["text"], "route": "prompted"}
            return choice_fields(trace.log_probs) | written | whole

        return Posed(prompt, Generate(state, TRACE_TOKENS, chat.stops, closing), read)
