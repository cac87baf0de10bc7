"""What a state can be asked: the queries that each question takes, and how their answers are read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from string import ascii_uppercase
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from kvsplice.beds.core.probes import ANSWER_TOKENS, choice_prompt
from kvsplice.conversation.conversation import Conversation
from kvsplice.conversation.messages import Json
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.renderer import assistant
from kvsplice.interventions.queries import Generate, Generation, Query, Sampler, Score
from kvsplice.interventions.states import Ids, State

T = TypeVar("T")


@dataclass(frozen=True)
class Answer:
    """A forced choice's answer, averaged over the orders in which the options were shown.

    Attributes:
        log_odds: the log-odds of the first option against all the others, in nats, from each option's mean
            log-probability.
        probability: the probability of the first option, among the options.
        mass: the probability of the options together. If it is low, the model would say something else.
        prompts: the whole user turn that was scored in each order, which is what `model_inputs` and `attention`
            should get.
        probabilities: the probability of each option, among the options.
    """

    log_odds: float
    probability: float
    mass: float
    prompts: tuple[str, ...] = ()
    probabilities: dict[str, float] = field(default_factory=dict, hash=False)


class WrittenAnswer(str):
    """An answer's text, with any reasoning kept apart."""

    trace: str
    cut: bool
    trace_cut: bool
    """These say whether the answer, and the trace, reached their limits of tokens."""

    @classmethod
    def of(cls, chat: Chat, prefill: Ids, answer: Generation, trace: Generation) -> WrittenAnswer:
        # Decoded after the prefill, since some tokenizers drop the space that opens a text.
        text = cls(chat.decode(prefill + answer.ids).removeprefix(chat.decode(prefill)))
        text.trace, text.cut, text.trace_cut = chat.decode(trace.ids), answer.truncated, trace.truncated
        return text


class WrittenReply(str):
    """A reply's text that remembers its tokens, since a model may spell a text otherwise than its tokenizer does."""

    chat: Chat
    ids: Ids
    cut: bool

    @classmethod
    def of(cls, chat: Chat, ids: Ids, *, cut: bool) -> WrittenReply:
        text = cls(chat.decode(ids))
        text.chat, text.ids, text.cut = chat, ids, cut
        return text


def followed_by(conversation: Conversation, messages: Sequence[Json], last: object) -> Conversation:
    """With more turns. If the `last` was given as a reply that this model wrote, it keeps its tokens."""
    if isinstance(last, WrittenReply) and last.chat is conversation.layout.chat and messages[-1]["role"] == "assistant":
        return conversation.then([*messages[:-1], assistant(str(last))], last.ids, cut=last.cut)
    return conversation.then(messages)


@dataclass(frozen=True)
class Asking(Generic[T]):
    """The queries that one question takes, and how their answers are read."""

    queries: Sequence[Query]
    read: Callable[[list[Any]], T]


class Writing(NamedTuple):
    """A request for an answer in words."""

    conversation: Conversation
    probe: str | None
    prefill: str
    sampler: Sampler | None


def answer_all(engine: Engine, questions: Iterable[Asking[T]]) -> list[T]:
    """In order, packed into as few jobs as fit."""
    jobs = engine.stream(((question, question.queries) for question in questions), keep=True)
    return [question.read(answers) for job in jobs for question, answers in job]


def written(engine: Engine, asked: Sequence[Writing], max_tokens: int, trace_tokens: int) -> list[WrittenAnswer]:
    """Each answer, of at most `max_tokens`. With `trace_tokens`, the model thinks first, for at most so many."""
    if not asked:
        return []
    chat = asked[0].conversation.layout.chat
    states = [writing.conversation.probed(writing.probe, think=bool(trace_tokens)) for writing in asked]
    samplers = [writing.sampler for writing in asked]
    prefills = [prefill_ids(writing.conversation, writing.prefill) for writing in asked]
    if trace_tokens:
        thoughts = _thoughts(engine, chat, states, samplers, trace_tokens)
        queries = [
            Generate(state, max_tokens, chat.stops, sampler=sampler, written=closed + prefill)
            for state, sampler, (_, closed), prefill in zip(states, samplers, thoughts, prefills, strict=True)
        ]
    else:
        thoughts = [(Generation((), False), ())] * len(asked)
        queries = [
            Generate(state.then(prefill), max_tokens, chat.stops, sampler=sampler)
            for state, sampler, prefill in zip(states, samplers, prefills, strict=True)
        ]
    answers = _generated(engine, queries)
    return [
        WrittenAnswer.of(chat, prefill, answer, trace)
        for prefill, answer, (trace, _) in zip(prefills, answers, thoughts, strict=True)
    ]


def prefill_ids(conversation: Conversation, prefill: str) -> Ids:
    """The tokens of the start of the model's answer."""
    layout = conversation.layout
    if not prefill:
        return ()
    require_answer_first(conversation)
    return layout.chat.encode_answer_start(prefill) if layout.chat.template else layout.answer(prefill)


def _thoughts(
    engine: Engine, chat: Chat, states: Sequence[State], samplers: Sequence[Sampler | None], most_tokens: int
) -> list[tuple[Generation, Ids]]:
    """Each state's reasoning trace, and its tokens with those that close it."""
    closing = chat.thinking_closing((0,))
    queries = [
        Generate(state, most_tokens, chat.stops, closing, sampler and replace(sampler, seed=f"{sampler.seed}, trace"))
        for state, sampler in zip(states, samplers, strict=True)
    ]
    thoughts = []
    for trace in _generated(engine, queries):
        closed = trace.ids + (closing.forced if trace.truncated else closing.natural)
        # The first token of a longer closing tag was written with the trace.
        ends_in_tag = closing.only_after and not trace.truncated
        thoughts.append((replace(trace, ids=trace.ids[:-1]) if ends_in_tag else trace, closed))
    return thoughts


def _generated(engine: Engine, queries: Iterable[Generate]) -> list[Generation]:
    return answer_all(engine, (Asking([query], itemgetter(0)) for query in queries))


def forced_choice(conversation: Conversation, text: str, options: Sequence[str], readout: str) -> Asking[Answer]:
    """As letters, the options are shown in each of their rotations, so that each stands once under each letter."""
    options = _vetted(options, readout)
    if not isinstance(text, str):
        raise KvspliceError(f"A probe is a text, and this is a {type(text).__name__}.")
    require_answer_first(conversation)
    layout, count = conversation.layout, len(options)
    labels = ascii_uppercase[:count] if readout == "letters" else ANSWER_TOKENS[readout]
    tokens: list[Ids]
    if layout.chat.template:
        tokens = [(layout.chat.answer_token(label),) for label in labels]
    else:
        tokens = [layout.answer(f" {label}") for label in labels]

    prompts, queries = [], []
    for shift in range(count if readout == "letters" else 1):
        prompt = choice_prompt(text, options[shift:] + options[:shift], readout)
        # A base model has no turn of its own to answer in.
        prompts.append(prompt if layout.chat.template else f"{prompt} Answer:")
        by_option = tuple(tokens[(option - shift) % count] for option in range(count))
        queries.append(Score(conversation.probed(prompts[-1]), by_option))

    def read(by_order: list[Any]) -> Answer:
        log_probs = np.array(by_order)  # [orders, options]
        log_mass = np.logaddexp.reduce(log_probs, axis=1)
        # A liking for one letter cancels in each option's mean, since each stands once under each letter.
        first, *others = log_probs.mean(0)
        log_odds = first - np.logaddexp.reduce(others)
        probabilities = np.exp(log_probs - log_mass[:, None]).mean(0).tolist()
        by_name = dict(zip(options, probabilities, strict=True))
        return Answer(float(log_odds), probabilities[0], float(np.exp(log_mass).mean()), tuple(prompts), by_name)

    return Asking(queries, read)


def _vetted(options: Sequence[str], readout: str) -> tuple[str, ...]:
    if isinstance(options, str) or not 2 <= len(set(options)) == len(options) <= len(ascii_uppercase):
        raise KvspliceError(f"A choice takes from two to {len(ascii_uppercase)} different options.")
    are_yes_and_no = [str(option).casefold() for option in options] == ["yes", "no"]
    if readout != "letters" and not (readout == "words" and are_yes_and_no):
        raise KvspliceError('The readout is "letters", or "words" with the options yes and no.')
    return tuple(options)


def scored(conversation: Conversation, text: str | None, answers: Sequence[str]) -> Asking[dict[str, float]]:
    """The log-probability that the model's turn after `text` starts with each of `answers`."""
    are_texts = not isinstance(answers, str) and all(isinstance(answer, str) and answer.strip() for answer in answers)
    if not (are_texts and len(answers)):
        raise KvspliceError('The answers are a list of texts, such as ["Paris", "Madrid"].')
    require_answer_first(conversation)
    query = Score(conversation.probed(text), tuple(map(conversation.layout.answer, answers)))
    return Asking([query], lambda found: dict(zip(answers, found[0], strict=True)))


def require_answer_first(conversation: Conversation) -> None:
    if conversation.layout.thinks_unasked:
        raise KvspliceError(
            "This model always thinks, or chat_template_kwargs switch thinking on, so its turn does not start with "
            "its answer. Use ask, without a prefill."
        )
