"""One readout's measurements as per-item columns, and the contrasts that a bed computes from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import numpy as np
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.classify import Given, PoolIndex, class_of, read_answer
from kvsplice.beds.core.columns import Column
from kvsplice.beds.core.conclusions import stated_answer
from kvsplice.beds.core.measurement import Key, Measurement, Quantity
from kvsplice.beds.core.mentions import mentions
from kvsplice.beds.core.probes import THINKING, Choice, FreeText, Probe, placeholders
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.text import PLACEHOLDER, fill
from kvsplice.interventions.errors import KvspliceError
from kvsplice.stats import bootstrap, rates, ratios
from kvsplice.stats.bootstrap import Values
from kvsplice.stats.estimate import Estimate
from kvsplice.stats.fallback import Flips, flips
from kvsplice.stats.orders import mean_probability

Measure = Literal["log_odds", "probability", "answers"]
MENTIONS = "mentions "
"""Opens the measure of a free text that is whether it has the text that follows."""
UNITS = {"log_odds": "nats", "probability": "probability", "answers": "rate"}


@dataclass
class Contrast:
    """A figure over items. Resampling is put off until `estimate` is read, since a subset needs only one contrast."""

    label: str
    unit: str
    post_hoc: bool
    statistic: Callable[..., Estimate]
    """It takes the values of each of `columns`."""
    columns: tuple[Column, ...]
    """One column, or a share's part and whole, or the two sides of a correlation."""
    flips: Flips | None = None

    @cached_property
    def estimate(self) -> Estimate:
        return self.statistic(*(column.values for column in self.columns))

    @property
    def by_item(self) -> Values | None:
        """Each item's own part in it. For a share, that is its part in the numerator."""
        return None if self.unit == "r" else self.columns[0].values


class Analysis:
    """One readout's measurements as columns, and their contrasts.

    Columns are [items], with NaN where a cell does not apply to an item or is not measured.
    """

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
        self._by_item: dict[tuple[Probe, Cell], list[list[Measurement]]] = {}
        self._fields: dict[tuple[Quantity, Probe, Cell], Values] = {}
        self._given: dict[tuple[Probe, Cell], dict[str, list[Given]]] = {}
        self._stated: dict[tuple[Probe, Cell], Values] = {}

    def restricted_to(self, items: Sequence[Item]) -> Analysis:
        subset = Analysis(items, self._rows, self.readout, self._pool)
        subset._given = self._given
        return subset

    def rows(self, probe: Probe, cell: Cell) -> list[list[Measurement]]:
        """Per item, its row in each order, or none."""
        probe = probe.read_as(self.readout)
        if (probe, cell) not in self._by_item:
            self._by_item[probe, cell] = [self._all_or_none(probe.keys(item, cell)) for item in self.items]
        return self._by_item[probe, cell]

    def _all_or_none(self, keys: Sequence[Key]) -> list[Measurement]:
        try:
            return [self._rows[key] for key in keys]
        except KeyError:
            return []

    def field(self, name: Quantity, probe: Probe, cell: Cell) -> Values:
        """A stored number, as [items, orders]."""
        if (name, probe, cell) not in self._fields:
            self._fields[name, probe, cell] = self._read_field(name, probe, cell)
        return self._fields[name, probe, cell].copy()

    def _read_field(self, name: Quantity, probe: Probe, cell: Cell) -> Values:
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

    def stated(self, probe: Choice, cell: Cell) -> Values:
        """What each trace states, as [items, orders]: 1 for the first option, -1 for the second, and else NaN."""
        if (probe, cell) not in self._stated:
            read, signs = probe.read_as(self.readout), {True: 1, False: -1, None: np.nan}
            table = [[signs[stated_answer(read, row)] for row in rows] for rows in self.rows(probe, cell)]
            padded = [row or [np.nan] * len(read.orders) for row in table]
            self._stated[probe, cell] = np.array(padded, float).reshape(len(self.items), len(read.orders))
        return self._stated[probe, cell]

    def signs(self, probe: Probe, cell: Cell, measure: Measure = "log_odds") -> Values:
        """Each answer, as [items, orders]: 1 for the first option, -1 for the second, and 0 for a tie."""
        if measure == "answers" and isinstance(probe, Choice) and probe.phase == THINKING:
            return self.stated(probe, cell)
        return np.asarray(np.sign(self.field("log_odds", probe, cell)))

    def answers(self, probe: Probe, cell: Cell) -> Values:
        """The share of an item's answers that are the first option. A trace's answer is the one that it states."""
        return mean_of_known((self.signs(probe, cell, "answers") + 1) / 2)

    def column(self, measure: str, probe: Probe, cell: Cell) -> Column:
        """`measure` is a `Measure` of a scored probe, or a class of a free text's answers, or what those mention."""
        if measure.startswith(MENTIONS):
            values = self.mentioning(measure.removeprefix(MENTIONS), probe, cell)
        elif isinstance(probe, FreeText):
            values = self.gives(measure, probe, cell)
        else:
            read = {"log_odds": self.log_odds, "probability": self.probability, "answers": self.answers}[measure]
            values = read(probe, cell)
        return Column.of(values, measure, (probe.read_as(self.readout),), cell)

    def pooled(self, measure: str, probes: Sequence[Probe], cell: Cell) -> Column:
        """The mean of several probes, within each item."""
        values = np.mean([self.column(measure, probe, cell).values for probe in probes], axis=0)
        return Column.of(values, measure, tuple(probe.read_as(self.readout) for probe in probes), cell)

    def difference(self, measure: str, probe: Probe, cell: Cell, baseline: Cell) -> Column:
        return self.column(measure, probe, cell) - self.column(measure, probe, baseline)

    def flips(self, probes: Sequence[Probe], cell: Cell, baseline: Cell) -> Flips:
        """Over all of `probes` together."""
        orders = max(len(probe.read_as(self.readout).orders) for probe in probes)
        tables = (
            np.vstack([np.broadcast_to(self.signs(probe, own), (len(self.items), orders)) for probe in probes])
            for own in (cell, baseline)
        )
        return flips(*tables)

    def given(self, probe: FreeText, cell: Cell) -> list[list[Given]]:
        """Per item, what each of its answers gives. A sampled probe has several."""
        known = self._given.setdefault((probe, cell), {})
        for item, rows in zip(self.items, self.rows(probe, cell), strict=True):
            if rows and item.item not in known:
                known[item.item] = [read_answer(row, item, self._pool, rewording=probe.rewording) for row in rows]
        return [known.get(item.item, []) for item in self.items]

    def classes(self, probe: FreeText, cell: Cell) -> list[list[str]]:
        """Per item, the class of each answer. There is none where the cell does not say which question it shows."""
        return [
            [class_of(given, cell, rewording=probe.rewording) for given in answers if cell.visible]
            for answers in self.given(probe, cell)
        ]

    def gives(self, name: str, probe: FreeText, cell: Cell) -> Values:
        """The share of an item's free-text answers that are of the class `name`."""
        return np.array(
            [found.count(name) / len(found) if found else np.nan for found in self.classes(probe, cell)], float
        )

    def mentioning(self, template: str, probe: Probe, cell: Cell) -> Values:
        """The share of an item's free-text answers that mention `template`, unless it lacks one of its placeholders."""
        shares = []
        for item, rows in zip(self.items, self.rows(probe, cell), strict=True):
            known = placeholders(item, cell)
            applies = rows and all(known[name] for name in PLACEHOLDER.findall(template))
            shares.append(
                np.mean([mentions(row.text or "", fill(template, known)) for row in rows]) if applies else np.nan
            )
        return np.array(shares, float)

    def compare(
        self,
        name: str,
        probe: Probe,
        cell: Cell,
        baseline: Cell | Probe,
        measure: Measure = "log_odds",
        *,
        post_hoc: bool = False,
    ) -> Column:
        """Add the contrast of a forced choice with another cell, or with another probe, and return its column."""
        other = (probe, baseline) if isinstance(baseline, Cell) else (baseline, cell)
        label = f"{probe.name}: {cell.name} − {baseline.name}"
        label = label if isinstance(baseline, Cell) else f"{probe.name} − {baseline.name}, in {cell.name}"
        values = self.column(measure, probe, cell) - self.column(measure, *other)
        self.mean(
            name, label + (", by answers" if measure == "answers" else ""), values, UNITS[measure], post_hoc=post_hoc
        )
        self.contrasts[name].flips = flips(self.signs(probe, cell, measure), self.signs(*other, measure))
        return values

    def mean(
        self, name: str, label: str, values: Column | Values, unit: str = "nats", *, post_hoc: bool = False
    ) -> None:
        column = _as_column(values)
        is_bounded = unit in ("probability", "rate") and not (abs(column.values) > 1).any()
        statistic = partial(bootstrap.mean, triads=self.triads, limits=(-1, 1) if is_bounded else bootstrap.UNLIMITED)
        self.contrasts[name] = Contrast(label, unit, post_hoc, statistic, (column,))

    def rate(self, name: str, label: str, outcomes: Column | Values) -> None:
        statistic = partial(rates.rate, triads=self.triads)
        self.contrasts[name] = Contrast(label, "rate", False, statistic, (_as_column(outcomes),))

    def share(self, name: str, label: str, part: Column, whole: Column, *, post_hoc: bool = False) -> None:
        statistic = partial(ratios.share, triads=self.triads)
        self.contrasts[name] = Contrast(label, "ratio", post_hoc, statistic, (part, whole))

    def correlation(self, name: str, label: str, x: Values, y: Values) -> None:
        statistic = partial(ratios.correlation, triads=self.triads)
        self.contrasts[name] = Contrast(label, "r", False, statistic, (Column(x), Column(y)))


def _as_column(values: Column | Values) -> Column:
    return values if isinstance(values, Column) else Column(values)


def above(values: Values, threshold: float = 0) -> Values:
    """1 where a value exceeds `threshold`, and 0 where it does not. Unlike `>`, it leaves a missing value missing."""
    return np.where(np.isnan(values), np.nan, values > threshold)


def mean_of_known(table: Values) -> Values:
    """Of each row of [items, values], leaving NaN aside. It is NaN where a row has nothing else."""
    known = (~np.isnan(table)).sum(axis=1)
    return np.asarray(np.nansum(table, axis=1) / np.where(known, known, np.nan))
