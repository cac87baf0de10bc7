"""Ratios of means, and correlations."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from kvsplice.stats.bootstrap import Clusters, Values, bootstrap, mean
from kvsplice.stats.estimate import Estimate


def share(part: Values, whole: Values, triads: Clusters) -> Estimate:
    """mean(part) ÷ mean(whole), undefined where the interval of `whole` touches 0."""
    denominator = mean(np.where(np.isnan(part), np.nan, whole), triads)
    if denominator.touches_zero:
        return Estimate(denominator.n, clusters=denominator.clusters)
    ratio = bootstrap([part, whole], triads, np.divide)
    return replace(ratio, triad_lo=None, triad_hi=None) if denominator.by_triad().touches_zero else ratio


def correlation(x: Values, y: Values, triads: Clusters) -> Estimate:
    """Pearson's r across items, undefined where either side is constant."""
    present = ~np.isnan(x + y)
    if len(np.unique(x[present])) < 2 or len(np.unique(y[present])) < 2:
        return Estimate(int(present.sum()))
    x, y = x - np.nanmean(x), y - np.nanmean(y)
    return bootstrap([x, y, x * x, y * y, x * y], triads, _pearson, (-1, 1))


def _pearson(x: Values, y: Values, xx: Values, yy: Values, xy: Values) -> Values:
    return np.asarray(np.clip((xy - x * y) / np.sqrt((xx - x * x) * (yy - y * y)), -1, 1))
