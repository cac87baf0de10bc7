"""A bed: what to measure, and what to compute from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.measurement import Key
from kvsplice.beds.core.probes import Choice, Probe
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.beds.items.source import ItemSource


class ProbedCell(NamedTuple):
    """A probe that is put to a cell. A bed's design is a list of these."""

    cell: Cell
    probe: Probe

    def keys(self, item: Item) -> list[Key]:
        return self.probe.keys(item, self.cell)


def cross(cells: Iterable[Cell], *probes: Probe) -> tuple[ProbedCell, ...]:
    return tuple(ProbedCell(cell, probe) for cell in cells for probe in probes)


class Successor(NamedTuple):
    """The bed that replaces another, why, and for which models if not for all."""

    bed: str
    why: str
    models: str = ""

    def __str__(self) -> str:
        return f"By {self.bed}{(f', for {self.models}' if self.models else '')}: {self.why}."


@dataclass(frozen=True)
class Bed:
    """One experiment. `analyse` adds its contrasts to an analysis; per-cell figures need no declaring."""

    name: str
    summary: str
    design: tuple[ProbedCell, ...]
    analyse: Callable[[Analysis], None]
    source: ItemSource = QUESTIONS
    superseded_by: Successor | None = None

    def readouts(self, wanted: str = "both") -> tuple[str, ...]:
        """Those of this bed's readouts that `--readout wanted` means."""
        if not any(isinstance(probed.probe, Choice) for probed in self.design):
            return ("text",)
        return ("letters", "words") if wanted == "both" else (wanted,)

    def design_for(self, readout: str) -> list[ProbedCell]:
        return [ProbedCell(probed.cell, probed.probe.read_as(readout)) for probed in self.design]
