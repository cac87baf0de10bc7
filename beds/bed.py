"""A bed: what to measure, and what to compute from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from beds.cells import Cell
from beds.items import Item
from beds.probes import Choice, Probe

if TYPE_CHECKING:
    from beds.sheet import Sheet
    from interventions.chat import Chat

Key = tuple[str, str, str, int | None]
"""A measurement's item, cell, probe and order."""

Row = dict[str, Any]


class Ask(NamedTuple):
    cell: Cell
    probe: Probe

    def keys(self, item: Item) -> Iterator[Key]:
        if (subject := self.cell.subject_id(item)) is not None:
            yield from ((subject, self.cell.name, self.probe.name, order) for order in self.probe.orders)


def cross(cells: Iterable[Cell], *probes: Probe) -> tuple[Ask, ...]:
    return tuple(Ask(cell, probe) for cell in cells for probe in probes)


@dataclass(frozen=True)
class Bed:
    """`analyse` adds the bed's contrasts to a sheet; per-cell figures need no declaring.

    With `draw`, the bed makes its own raw-text items from a chat, seed, item set and count, and
    needs neither a pool nor a chat template. `needs` is a pool column that it cannot do without.
    """

    name: str
    summary: str
    asks: tuple[Ask, ...]
    analyse: Callable[[Sheet], None]
    draw: Callable[[Chat, int, int, int], list[Item]] | None = None
    needs: str | None = None

    def readouts(self, wanted: str = "both") -> tuple[str, ...]:
        """Those of this bed's readouts that `--readout wanted` means."""
        if not any(isinstance(ask.probe, Choice) for ask in self.asks):
            return ("text",)
        return ("letters", "words") if wanted == "both" else (wanted,)

    def asks_for(self, readout: str) -> list[Ask]:
        return [Ask(ask.cell, ask.probe.read_as(readout)) for ask in self.asks]
