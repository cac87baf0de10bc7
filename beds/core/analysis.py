"""One readout's measurements as per-item columns, and the contrasts that a bed computes from them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from kvsplice.beds.core.bed import Key, ProbedCell, Row
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.classify import classify
from kvsplice.beds.core.probes import Probe
from kvsplice.beds.items.item import Item
from kvsplice.stats import bootstrap, rates, ratios
from kvsplice.stats.bootstrap import Values
from kvsplice.stats.estimate import Estimate
from scipy.special import expit


@dataclass(frozen=True)
class Contrast:
    label: str
    unit: str
    estimate: Estimate
    post_hoc: bool


class Analysis:
    """Columns are [items], with NaN where a cell does not apply to an item or is not measured."""

    def __init__(self, items: Sequence[Item], rows: Mapping[Key, Row], readout: str, pool: Collection[str]) -> None:
        self.items = items
        self.readout = readout
        self.triads = np.array([item.triad for item in items], dtype=np.int64)
        self.contrasts: dict[str, Contrast] = {}
        self.notes: list[str] = []
        self._rows = rows
        self._pool = pool

    def rows(self, probe: Probe, cell: Cell) -> list[list[Row]]:
        """Per item, its row in each order, or none."""
        probed = ProbedCell(cell, probe.read_as(self.readout))
        keys = [list(probed.keys(item)) for item in self.items]
        return [[self._rows[key] for key in own] if all(key in self._rows for key in own) else [] for own in keys]

    def field(self, name: str, probe: Probe, cell: Cell) -> Values:
        """A stored number, as [items, orders]."""
        orders = len(probe.read_as(self.readout).orders)
        table = [[row[name] for row in rows] or [np.nan] * orders for rows in self.rows(probe, cell)]
        return np.array(table, dtype=float).reshape(len(self.items), orders)

    def log_odds(self, probe: Probe, cell: Cell) -> Values:
        return np.asarray(self.field("log_odds", probe, cell).mean(axis=1))

    def probability(self, probe: Probe, cell: Cell) -> Values:
        """The mean of the orders' probabilities, which is not the sigmoid of their mean log-odds."""
        return np.asarray(expit(self.field("log_odds", probe, cell)).mean(axis=1))

    def gap(self, probe: Probe, cell: Cell, baseline: Cell) -> Values:
        """`cell` minus `baseline`, in nats."""
        return self.log_odds(probe, cell) - self.log_odds(probe, baseline)

    def classes(self, probe: Probe, cell: Cell) -> list[str | None]:
        pairs = zip(self.items, self.rows(probe, cell), strict=True)
        return [classify(rows[0], item, cell, self._pool) if rows else None for item, rows in pairs]

    def gives(self, name: str, probe: Probe, cell: Cell) -> Values:
        """1 where the free-text answer is of the class `name`."""
        return np.array([np.nan if found is None else found == name for found in self.classes(probe, cell)], float)

    def mean(self, name: str, label: str, values: Values, unit: str = "nats", *, post_hoc: bool = False) -> None:
        self.contrasts[name] = Contrast(label, unit, bootstrap.mean(values, self.triads), post_hoc)

    def rate(self, name: str, label: str, outcomes: Values | np.typing.NDArray[np.bool_]) -> None:
        self.contrasts[name] = Contrast(label, "rate", rates.rate(outcomes.astype(float), self.triads), False)

    def share(self, name: str, label: str, part: Values, whole: Values, *, post_hoc: bool = False) -> None:
        self.contrasts[name] = Contrast(label, "ratio", ratios.share(part, whole, self.triads), post_hoc)

    def correlation(self, name: str, label: str, x: Values, y: Values) -> None:
        self.contrasts[name] = Contrast(label, "r", ratios.correlation(x, y, self.triads), False)
