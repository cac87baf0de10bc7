"""The paired percentile bootstrap, over items and over triads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from kvsplice.stats.estimate import Estimate
from numpy.typing import NDArray

Values = NDArray[np.float64]
Clusters = NDArray[np.int64]

RESAMPLES = 10_000
SEED = 0
_CHUNK = 500


def mean(values: Values, triads: Clusters) -> Estimate:
    return bootstrap([values], triads, lambda average: average)


def bootstrap(columns: Sequence[Values], triads: Clusters, statistic: Callable[..., Values]) -> Estimate:
    """`statistic` of the columns' means, which are resampled together.

    Each column is [items]. An item that is NaN in any column is left out of all.
    """
    table = np.column_stack(columns).astype(float)
    present = ~np.isnan(table).any(axis=1)
    table, count = table[present], int(present.sum())
    if not count:
        return Estimate(0)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(statistic(*table.mean(axis=0)))
        if not np.isfinite(value):
            return Estimate(count)
        by_item = _interval(table, np.arange(count), statistic)
        by_triad = _interval(table, np.unique(triads[present], return_inverse=True)[1], statistic)
    return Estimate(count, value, *by_item, *by_triad)


def _interval(table: Values, units: Clusters, statistic: Callable[..., Values]) -> tuple[float | None, float | None]:
    """The 95% interval from resampling `units` [items] whole. One unit shows no spread, so it has none."""
    count = int(units.max()) + 1
    if count < 2:
        return None, None
    sums = np.zeros((count, table.shape[1] + 1))
    np.add.at(sums, units, np.column_stack([table, np.ones(len(table))]))
    totals = np.concatenate([chunk @ sums for chunk in _multiplicities(count)])
    draws = statistic(*(totals[:, :-1] / totals[:, -1:]).T)
    if not np.isfinite(draws).all():
        return None, None
    lo, hi = np.percentile(draws, [2.5, 97.5])
    return float(lo), float(hi)


@lru_cache(maxsize=8)
def _multiplicities(units: int) -> list[NDArray[np.uint8]]:
    """How often each unit is drawn in each resample, as chunks of [resamples, units]."""
    generator = np.random.default_rng(SEED)
    equal = np.full(units, 1 / units)
    return [generator.multinomial(units, equal, _CHUNK).astype(np.uint8) for _ in range(RESAMPLES // _CHUNK)]
