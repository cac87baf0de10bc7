"""One readout's measurements as per-item columns, and the contrasts that a bed computes from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.classify import PoolIndex, classify
from kvsplice.beds.core.measurement import Key, Measurement, Quantity
from kvsplice.beds.core.probes import Probe
from kvsplice.beds.items.item import Item
from kvsplice.interventions.errors import KvspliceError
from kvsplice.stats import bootstrap, rates, ratios
from kvsplice.stats.bootstrap import Values
from kvsplice.stats.estimate import Estimate
from kvsplice.stats.orders import mean_probability


@dataclass
class Contrast:
    """Resampling is put off until `estimate` is read, since a subset of items needs only one contrast."""

    label: str
    unit: str
    post_hoc: bool
    compute: Callable[[], Estimate]

    @cached_property
    def estimate(self) -> Estimate:
        return self.compute()


class Analysis:
    """Columns are [items], with NaN where a cell does not apply to an item or is not measured."""

    def __init__(
        self, items: Sequence[Item], rows: Mapping[Key, Measurement], readout: str, pool: PoolIndex | None = None
    ) -> None:
        self.items = items
        self.readout = readout
        self.triads = np.array([item.triad for item in items], dtype=np.int64)
        self.contrasts: dict[str, Contrast] = {}
        self.notes: list[str] = []
        self._rows = rows
        self._pool = pool or PoolIndex(())
        self._classes: dict[tuple[Probe, Cell], list[str | None]] = {}

    def restricted_to(self, items: Sequence[Item]) -> Analysis:
        return Analysis(items, self._rows, self.readout, self._pool)

    def rows(self, probe: Probe, cell: Cell) -> list[list[Measurement]]:
        """Per item, its row in each order, or none."""
        probe = probe.read_as(self.readout)
        keys = [probe.keys(item, cell) for item in self.items]
        return [[self._rows[key] for key in own] if all(key in self._rows for key in own) else [] for own in keys]

    def field(self, name: Quantity, probe: Probe, cell: Cell) -> Values:
        """A stored number, as [items, orders]."""
        orders = len(probe.read_as(self.readout).orders)
        table = [[getattr(row, name) for row in rows] or [np.nan] * orders for rows in self.rows(probe, cell)]
        if any(None in values for values in table):
            raise KvspliceError(f"measurements.jsonl is damaged: a row of {probe.name} in {cell.name} has no {name}.")
        return np.array(table, dtype=float).reshape(len(self.items), orders)

    def log_odds(self, probe: Probe, cell: Cell) -> Values:
        return np.asarray(self.field("log_odds", probe, cell).mean(axis=1))

    def probability(self, probe: Probe, cell: Cell) -> Values:
        return mean_probability(self.field("log_odds", probe, cell))

    def gap(self, probe: Probe, cell: Cell, baseline: Cell) -> Values:
        """`cell` minus `baseline`, in nats."""
        return self.log_odds(probe, cell) - self.log_odds(probe, baseline)

    def classes(self, probe: Probe, cell: Cell) -> list[str | None]:
        if (probe, cell) not in self._classes:
            pairs = zip(self.items, self.rows(probe, cell), strict=True)
            found = [classify(rows[0], item, cell, self._pool) if rows else None for item, rows in pairs]
            self._classes[probe, cell] = found
        return self._classes[probe, cell]

    def gives(self, name: str, probe: Probe, cell: Cell) -> Values:
        """1 where the free-text answer is of the class `name`."""
        return np.array([np.nan if found is None else found == name for found in self.classes(probe, cell)], float)

    def mean(self, name: str, label: str, values: Values, unit: str = "nats", *, post_hoc: bool = False) -> None:
        self.contrasts[name] = Contrast(label, unit, post_hoc, partial(bootstrap.mean, values, self.triads))

    def rate(self, name: str, label: str, outcomes: Values) -> None:
        self.contrasts[name] = Contrast(label, "rate", False, partial(rates.rate, outcomes, self.triads))

    def share(self, name: str, label: str, part: Values, whole: Values, *, post_hoc: bool = False) -> None:
        self.contrasts[name] = Contrast(label, "ratio", post_hoc, partial(ratios.share, part, whole, self.triads))

    def correlation(self, name: str, label: str, x: Values, y: Values) -> None:
        self.contrasts[name] = Contrast(label, "r", False, partial(ratios.correlation, x, y, self.triads))


def above(values: Values, threshold: float = 0) -> Values:
    """1 where a value exceeds `threshold`, and 0 where it does not. Unlike `>`, it leaves a missing value missing."""
    return np.where(np.isnan(values), np.nan, values > threshold)
