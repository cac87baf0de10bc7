"""A bed: what to measure, and what to compute from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.probes import Choice, Probe
from kvsplice.beds.items.item import Item

if TYPE_CHECKING:
    from kvsplice.beds.core.analysis import Analysis
    from kvsplice.interventions.models.chat import Chat

Key = tuple[str, str, str, int | None]
"""A measurement's item, cell, probe and order."""

Row = dict[str, Any]


class ProbedCell(NamedTuple):
    cell: Cell
    probe: Probe

    def keys(self, item: Item) -> Iterator[Key]:
        if (subject := self.cell.subject_id(item)) is not None:
            yield from ((subject, self.cell.name, self.probe.name, order) for order in self.probe.orders)


def cross(cells: Iterable[Cell], *probes: Probe) -> tuple[ProbedCell, ...]:
    return tuple(ProbedCell(cell, probe) for cell in cells for probe in probes)


@dataclass(frozen=True)
class Bed:
    """`analyse` adds the bed's contrasts to an analysis; per-cell figures need no declaring.

    With `draw`, the bed makes its own raw-text items from a chat, seed, item set and count, and
    needs neither a pool nor a chat template. `needs` is a pool column that it cannot do without.
    """

    name: str
    summary: str
    design: tuple[ProbedCell, ...]
    analyse: Callable[[Analysis], None]
    draw: Callable[[Chat, int, int, int], list[Item]] | None = None
    needs: str | None = None

    def readouts(self, wanted: str = "both") -> tuple[str, ...]:
        """Those of this bed's readouts that `--readout wanted` means."""
        if not any(isinstance(probed.probe, Choice) for probed in self.design):
            return ("text",)
        return ("letters", "words") if wanted == "both" else (wanted,)

    def design_for(self, readout: str) -> list[ProbedCell]:
        return [ProbedCell(probed.cell, probed.probe.read_as(readout)) for probed in self.design]
