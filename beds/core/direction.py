"""One vector that stands in for the stale cache: the cells that choose its layers, and those that test it.

It is fitted on the items of even triads, and tested on the others.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, Cell
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.tokens import ChatTokens
from kvsplice.interventions.states import Ids, Part, State, Steering, Vector
from numpy.typing import NDArray

_BANDS = 5


@dataclass(frozen=True)
class Direction:
    """The mean of off_cached − off_recomputed over the reply's values, in one band of layers."""

    layers: tuple[int, ...]
    values: list[list[list[float]]]
    """As [layers, kv_heads, width]."""

    @cached_property
    def arrays(self) -> list[NDArray[np.float64]]:
        return [np.array(layer) for layer in self.values]


def is_for_fitting(item: Item) -> bool:
    return item.triad % 2 == 0


@dataclass(frozen=True)
class BandCell(Cell):
    """off_recomputed, with stale values in one of five overlapping bands, each a third of the layers wide."""

    band: int

    def layers(self, depth: int) -> tuple[int, ...]:
        width = max(1, depth // 3)
        first = round(self.band * (depth - width) / (_BANDS - 1))
        return tuple(range(first, first + width))

    def subject_id(self, item: Item) -> str | None:
        return item.item if is_for_fitting(item) else None

    def state(self, tokens: ChatTokens, turn: Ids) -> State:
        (stale,) = OFF_CACHED.state(tokens, ()).spans
        part = Part(self.layers(tokens.chat.checkpoint.architecture.layers), keys=False)
        return OFF_RECOMPUTED.state(tokens, turn).overlaid(replace(stale, part=part))


@dataclass(frozen=True)
class SteeredCell(Cell):
    """With `scale` times the direction added to the reply's values. Until it is fitted, nothing is added.

    With `random`, each item gets a random vector of its own instead, of the same norm in each layer.
    """

    scale: float
    random: bool = False
    direction: Direction | None = field(default=None, compare=False)

    def subject_id(self, item: Item) -> str | None:
        return None if is_for_fitting(item) else item.item

    def state(self, tokens: ChatTokens, turn: Ids) -> State:
        state = super().state(tokens, turn)
        if self.direction is None:
            return state
        generator = np.random.default_rng(zlib.crc32(tokens.item.item.encode()))
        vectors = []
        for layer, numbers in zip(self.direction.layers, self.direction.arrays, strict=True):
            if self.random:
                noise = generator.standard_normal(numbers.shape)
                numbers = noise * np.linalg.norm(numbers) / np.linalg.norm(noise)
            vectors.append(Vector.of(layer, 1, self.scale * numbers[:, None]))
        return state.steered(Steering(state.spans[0].start, state.spans[0].length, tuple(vectors)))


BAND_CELLS = tuple(BandCell(f"band_{band}", "edited", "original", band) for band in range(_BANDS))
VECTOR_ADDED = SteeredCell("vector_added", "edited", "edited", 1)
VECTOR_REMOVED = SteeredCell("vector_removed", "edited", "original", -1)
RANDOM_ADDED = SteeredCell("random_added", "edited", "edited", 1, random=True)
RANDOM_REMOVED = SteeredCell("random_removed", "edited", "original", -1, random=True)
STEERED_CELLS = (VECTOR_ADDED, VECTOR_REMOVED, RANDOM_ADDED, RANDOM_REMOVED)
