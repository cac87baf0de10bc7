"""One stored measurement."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple, TypedDict

Route = Literal["native", "prompted"]
Quantity = Literal["log_odds", "mass", "truncated"]


class Key(NamedTuple):
    item: str
    cell: str
    probe: str
    order: int | None


class AnswerFields(TypedDict, total=False):
    """The fields of a `Measurement` that come from the model's answer."""

    log_odds: float
    mass: float
    text: str
    token_ids: list[int]
    truncated: bool
    route: Route


@dataclass(frozen=True, slots=True, kw_only=True)
class Measurement:
    """One probe's answer, on one item in one cell. A field is None where the kind of probe has no such thing."""

    item: str
    cell: str
    probe: str
    order: int | None = None
    """0 where a choice's first option is A, and 1 where it is B. For a sampled text, it is the seed's number."""
    prompt: str
    """The text of the probe turn."""
    log_odds: float | None = None
    """For the first option, in either order."""
    mass: float | None = None
    """The probability of the two options together."""
    surprisal: float | None = None
    """Of the whole reply, in nats. Only the rows of withdrawn beds have it."""
    text: str | None = None
    """The greedy answer, or the reasoning trace."""
    token_ids: list[int] | None = None
    truncated: bool | None = None
    """Whether the text was cut at its token cap."""
    route: Route | None = None
    """Whether a trace is from the model's own thinking mode, or from a request to reason."""

    def __post_init__(self) -> None:
        numbers = [number for number in (self.log_odds, self.mass, self.surprisal) if number is not None]
        # NaN marks a cell that does not apply, so a stored one would silently drop its item.
        if not all(map(math.isfinite, numbers)):
            raise ValueError("a measurement is not a finite number")
        for pair in (("log_odds", "mass"), ("text", "truncated")):
            if len(missing := [name for name in pair if getattr(self, name) is None]) == 1:
                raise ValueError(f"it has no {missing[0]}")
        if not numbers and self.text is None:
            raise ValueError("it has neither a number nor a text")

    @property
    def key(self) -> Key:
        return Key(self.item, self.cell, self.probe, self.order)

    def as_stored(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if value is not None}
