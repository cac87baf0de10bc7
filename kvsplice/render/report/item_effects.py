"""Each item's own part in a bed's contrasts."""

from __future__ import annotations

from typing import NamedTuple

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import Bed
from kvsplice.stats.bootstrap import Values
from kvsplice.store.run import Run


class ItemEffects(NamedTuple):
    label: str
    values: Values
    """[items], with NaN where an item does not count."""


class RecordingAnalysis(Analysis):
    """Keeps the column that each contrast is computed from, so that no bed has to declare it twice."""

    effects: dict[str, ItemEffects]

    @classmethod
    def of(cls, run: Run, bed: Bed, plain: Analysis) -> RecordingAnalysis:
        analysis = cls(plain.items, run.rows, plain.readout, run.pool_index)
        analysis.effects = {}
        bed.analyse(analysis)
        return analysis

    def mean(self, name: str, label: str, values: Values, unit: str = "nats", *, post_hoc: bool = False) -> None:
        super().mean(name, label, values, unit, post_hoc=post_hoc)
        self.effects[name] = ItemEffects(f"{label} ({unit})", values)

    def rate(self, name: str, label: str, outcomes: Values) -> None:
        super().rate(name, label, outcomes)
        self.effects[name] = ItemEffects(f"{label} (1 or 0)", outcomes)

    def share(self, name: str, label: str, part: Values, whole: Values, *, post_hoc: bool = False) -> None:
        super().share(name, label, part, whole, post_hoc=post_hoc)
        # A ratio of means is not the mean of the items' ratios, which are wild near 0.
        self.effects[name] = ItemEffects(f"the numerator of {label}", part)
