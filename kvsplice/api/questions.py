"""What a state can be asked: the queries that each question takes, and how their answers are read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from kvsplice.api.exchange import Exchange
from kvsplice.beds.core.probes import Choice
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.queries import Generate, Query, Score, choice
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


@dataclass(frozen=True)
class Asking(Generic[T]):
    queries: Sequence[Query]
    read: Callable[[list[Any]], T]


def answer_all(engine: Engine, questions: Iterable[Asking[T]]) -> list[T]:
    """In order, packed into as few jobs as fit."""
    jobs = engine.stream((question, question.queries) for question in questions)
    return [question.read(answers) for job in jobs for question, answers in job]


def greedy(exchange: Exchange, text: str, max_tokens: int) -> Asking[str]:
    chat = exchange.chat
    return Asking([Generate(exchange.probed(text), max_tokens, chat.stops)], lambda found: chat.decode(found[0].ids))


def forced_choice(exchange: Exchange, text: str, options: tuple[str, str], readout: str) -> Asking[Answer]:
    if isinstance(options, str) or len(options) != 2 or options[0] == options[1]:
        raise KvspliceError("A choice takes two different options.")
    if readout != "letters" and (readout != "words" or [o.casefold() for o in options] != ["yes", "no"]):
        raise KvspliceError('The readout is "letters", or "words" with the options yes and no.')

    def read(orders: list[Any]) -> Answer:
        log_odds, masses = zip(*map(choice, orders), strict=True)
        mean, mass = sum(log_odds) / len(orders), sum(masses) / len(orders)
        return Answer(mean, float(mean_probability(log_odds)), mass, prompts)

    probe = Choice("", text, options, readout=readout)
    prompts = tuple(probe.prompt(text, order) for order in probe.orders)
    queries = [
        Score(exchange.probed(prompt), probe.continuations(exchange.chat, order))
        for prompt, order in zip(prompts, probe.orders, strict=True)
    ]
    return Asking(queries, read)


def scored(exchange: Exchange, text: str, answers: Sequence[str]) -> Asking[dict[str, float]]:
    if isinstance(answers, str) or not len(answers) or not all(isinstance(a, str) and a.strip() for a in answers):
        raise KvspliceError('The answers are a list of texts, such as ["Paris", "Madrid"].')
    query = Score(exchange.probed(text), tuple(map(exchange.chat.encode_reply, answers)))
    return Asking([query], lambda found: dict(zip(answers, found[0], strict=True)))
