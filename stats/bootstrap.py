"""Intervals from resampling: the paired percentile bootstrap over items, and the jackknife over clusters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from kvsplice.stats.estimate import Estimate
from numpy.typing import NDArray
from scipy.special import stdtrit

Values = NDArray[np.float64]
Clusters = NDArray[np.int64]
Limits = tuple[float, float]
Interval = tuple[float | None, float | None]

UNLIMITED = (-np.inf, np.inf)
RESAMPLES = 10_000
SEED = 0
_CHUNK = 500
_FEW_UNITS = 400


def mean(values: Values, triads: Clusters, limits: Limits = UNLIMITED) -> Estimate:
    return bootstrap([values], triads, lambda average: average, limits)


def bootstrap(
    columns: Sequence[Values], triads: Clusters, statistic: Callable[..., Values], limits: Limits = UNLIMITED
) -> Estimate:
    """`statistic` of the columns' means, which are resampled together.

    Each column is [items]. An item that is NaN in any column is left out of all. `limits` are the least and the
    most that the statistic can be.
    """
    table = np.column_stack(columns).astype(float)
    present = ~np.isnan(table).any(axis=1)
    table, count = table[present], int(present.sum())
    if not count:
        return Estimate(0)
    names, clusters = np.unique(triads[present], return_inverse=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(statistic(*table.mean(axis=0)))
        if not np.isfinite(value):
            return Estimate(count, clusters=len(names))
        by_item = _percentile_interval(table, statistic)
        by_cluster = _jackknife_interval(table, clusters, statistic, limits)
    return Estimate(count, value, *by_item, *by_cluster, clusters=len(names))


def t_multiple(units: int) -> float:
    """How many standard errors make a 95% interval, where they are estimated from so many independent units."""
    return float(stdtrit(units - 1, 0.975))


def _percentile_interval(table: Values, statistic: Callable[..., Values]) -> Interval:
    """From resampling the rows of `table` [items, columns]. One item shows no spread, so it has none."""
    if len(table) < 2:
        return None, None
    chunks = (_of_few_units if len(table) <= _FEW_UNITS else _of_many_units)(len(table))
    totals = np.concatenate([chunk.astype(float) @ table for chunk in chunks])
    draws = statistic(*(totals / len(table)).T)
    if not np.isfinite(draws).all():
        return None, None
    lo, hi = np.percentile(np.sort(draws), [2.5, 97.5])
    return float(lo), float(hi)


def _jackknife_interval(
    table: Values, clusters: Clusters, statistic: Callable[..., Values], limits: Limits
) -> Interval:
    """A t interval from leaving out one cluster at a time. A bootstrap of ten clusters would cover only 89%."""
    count = int(clusters.max()) + 1
    if count < 2:
        return None, None
    sums = np.zeros((count, table.shape[1]))
    np.add.at(sums, clusters, table)
    without = (table.sum(axis=0) - sums) / (len(table) - np.bincount(clusters))[:, None]
    value = statistic(*table.mean(axis=0))
    error = np.sqrt((count - 1) * np.mean((statistic(*without.T) - value) ** 2))
    if not np.isfinite(error):
        return None, None
    lo, hi = np.clip(value + np.array([-1, 1]) * t_multiple(count) * error, *limits)
    return float(lo), float(hi)


def _multiplicities(units: int) -> list[NDArray[np.uint8]]:
    """How often each unit is drawn in each resample, as chunks of [resamples, units]."""
    generator = np.random.default_rng(SEED)
    equal = np.full(units, 1 / units)
    return [generator.multinomial(units, equal, _CHUNK).astype(np.uint8) for _ in range(RESAMPLES // _CHUNK)]


# Drawing is slow, and a run has dozens of sample sizes. Each takes 10 kB a unit, so only a few large ones are kept.
_of_few_units, _of_many_units = (lru_cache(kept)(_multiplicities) for kept in (64, 8))
