"""Measures some of a folder's rows again, where its identity cannot show that this model wrote them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from kvsplice.interventions.engine import Engine
from kvsplice.interventions.queries import Query, Score, TopTokens
from kvsplice.interventions.states import Ids, State

T = TypeVar("T")


@dataclass(frozen=True)
class StoredNumber:
    """A stored figure in nats. `read` takes it from the answer to `query`."""

    value: float
    query: Query
    read: Callable[[Any], float]


@dataclass(frozen=True)
class StoredText:
    """Tokens that the model wrote greedily after `state`. With `ended`, one of `stops` came next."""

    state: State
    ids: Ids
    stops: Ids
    ended: bool

    @property
    def query(self) -> TopTokens:
        return TopTokens(self.state, self.ids if self.ended else self.ids[:-1])


StoredAnswer = StoredNumber | StoredText


def spread(rows: Sequence[T], count: int) -> list[T]:
    """At most `count`, evenly from the first to the last, since a folder's model may have changed on the way."""
    places = {round(step * (len(rows) - 1) / (count - 1)) for step in range(count)} if rows else set()
    return [rows[place] for place in sorted(places)]


def largest_gap(engine: Engine, sample: Sequence[StoredAnswer]) -> float:
    """How far this model is from the stored answers at most, in nats."""
    gaps = []
    for stored, answer in zip(sample, engine.run([stored.query for stored in sample]), strict=True):
        if isinstance(stored, StoredNumber):
            gaps.append(abs(stored.read(answer) - stored.value))
        else:
            gaps.append(_text_gap(engine, stored, answer))
    return max(gaps)


def _text_gap(engine: Engine, text: StoredText, likeliest: Ids) -> float:
    """By how much the model prefers another token where it first parts from the text. Rounding can tip a near tie."""
    if set(text.ids) & set(text.stops):
        return float("inf")
    written: list[Ids] = [(token,) for token in text.ids]
    if text.ended:
        written.append(text.stops)
    for place, (allowed, token) in enumerate(zip(written, likeliest, strict=False)):
        if token not in allowed:
            rivals = tuple((*text.ids[:place], rival) for rival in (token, *allowed))
            ((best, *stored),) = engine.run([Score(text.state, rivals)])
            return float(best - max(stored, default=float("-inf")))
    return 0.0
