"""What a state can be asked: the queries that each question takes, and how their answers are read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Generic, TypeVar

from kvsplice.api.conversation import Conversation
from kvsplice.beds.core.probes import ANSWER_TOKENS, Choice
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.queries import Generate, Generation, Query, Sampler, Score, choice
from kvsplice.interventions.states import Ids
from kvsplice.stats.orders import mean_probability

T = TypeVar("T")


@dataclass(frozen=True)
class Answer:
    """A forced choice's answer: for the first option, and averaged over the orders."""

    log_odds: float
    probability: float
    mass: float
    """The probability of the two options together. If it is low, the model would say something else."""
    prompts: tuple[str, ...] = ()
    """The whole user turn that was scored in each order, which is what `model_inputs` and `attention` should get."""


class WrittenAnswer(str):
    """An answer's text, with any reasoning kept apart."""

    trace: str
    cut: bool
    trace_cut: bool
    """These say whether the answer, and the trace, reached their limits of tokens."""

    @classmethod
    def of(cls, chat: Chat, answer: Generation, trace: Generation) -> WrittenAnswer:
        text = cls(chat.decode(answer.ids))
        text.trace, text.cut, text.trace_cut = chat.decode(trace.ids), answer.truncated, trace.truncated
        return text


@dataclass(frozen=True)
class Asking(Generic[T]):
    """The queries that one question takes, and how their answers are read."""

    queries: Sequence[Query]
    read: Callable[[list[Any]], T]


def answer_all(engine: Engine, questions: Iterable[Asking[T]]) -> list[T]:
    """In order, packed into as few jobs as fit."""
    jobs = engine.stream((question, question.queries) for question in questions)
    return [question.read(answers) for job in jobs for question, answers in job]


def written(
    engine: Engine, asked: Sequence[tuple[Conversation, str | None, Sampler | None]], max_tokens: int, trace_tokens: int
) -> list[WrittenAnswer]:
    """For each conversation, probe and sampler. With `trace_tokens`, the model thinks first, for at most so many."""
    if not asked:
        return []
    chat = asked[0][0].layout.chat
    states = [conversation.probed(text, think=bool(trace_tokens)) for conversation, text, _ in asked]
    samplers, traces = [sampler for _, _, sampler in asked], [Generation((), False)] * len(asked)

    def generated(queries: Iterable[Generate]) -> list[Generation]:
        return answer_all(engine, (Asking([query], itemgetter(0)) for query in queries))

    reasoning: list[Ids] = [()] * len(asked)
    if trace_tokens:
        closing = chat.thinking_closing((0,))
        traces = generated(
            Generate(state, trace_tokens, chat.stops, closing, own and replace(own, seed=f"{own.seed}, trace"))
            for state, own in zip(states, samplers, strict=True)
        )
        reasoning = [trace.ids + (closing.forced if trace.truncated else closing.natural) for trace in traces]
        if closing.only_after:
            # The first token of a longer closing tag was written with the trace.
            traces = [trace if trace.truncated else replace(trace, ids=trace.ids[:-1]) for trace in traces]
    answers = generated(
        Generate(state, max_tokens, chat.stops, sampler=sampler, written=thought)
        for state, sampler, thought in zip(states, samplers, reasoning, strict=True)
    )
    return [WrittenAnswer.of(chat, *pair) for pair in zip(answers, traces, strict=True)]


def forced_choice(conversation: Conversation, text: str, options: tuple[str, str], readout: str) -> Asking[Answer]:
    if isinstance(options, str) or len(options) != 2 or options[0] == options[1]:
        raise KvspliceError("A choice takes two different options.")
    if readout != "letters" and (readout != "words" or [o.casefold() for o in options] != ["yes", "no"]):
        raise KvspliceError('The readout is "letters", or "words" with the options yes and no.')
    if not isinstance(text, str):
        raise KvspliceError(f"A probe is a text, and this is a {type(text).__name__}.")

    def read(orders: list[Any]) -> Answer:
        log_odds, masses = zip(*map(choice, orders), strict=True)
        mean, mass = sum(log_odds) / len(orders), sum(masses) / len(orders)
        return Answer(mean, float(mean_probability(log_odds)), mass, prompts)

    probe, layout = Choice("", text, options, readout=readout), conversation.layout

    def candidates(order: int | None) -> tuple[Ids, ...]:
        if layout.chat.template:
            return probe.continuations(layout.chat, order)
        return tuple(layout.answer(f" {name}") for name in ANSWER_TOKENS[readout])[:: -1 if order else 1]

    # A base model has no turn of its own to answer in.
    prompts = tuple(probe.prompt(text, order) + " Answer:" * (not layout.chat.template) for order in probe.orders)
    pairs = zip(prompts, probe.orders, strict=True)
    return Asking([Score(conversation.probed(prompt), candidates(order)) for prompt, order in pairs], read)


def scored(conversation: Conversation, text: str | None, answers: Sequence[str]) -> Asking[dict[str, float]]:
    if isinstance(answers, str) or not len(answers) or not all(isinstance(a, str) and a.strip() for a in answers):
        raise KvspliceError('The answers are a list of texts, such as ["Paris", "Madrid"].')
    query = Score(conversation.probed(text), tuple(map(conversation.layout.answer, answers)))
    return Asking([query], lambda found: dict(zip(answers, found[0], strict=True)))
