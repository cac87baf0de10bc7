"""Rates, with the exact bounds that stay honest at 0 and 1, where a bootstrap collapses."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from kvsplice.stats.bootstrap import Clusters, Values, mean, t_multiple
from kvsplice.stats.estimate import Estimate
from scipy.special import betaincinv

_TRIAD = 3


def exact_bounds(count: float, n: float) -> tuple[float, float]:
    """The two-sided 95% Clopper–Pearson interval."""
    lo = betaincinv(count, n - count + 1, 0.025) if count else 0.0
    hi = betaincinv(count + 1, n - count, 0.975) if count < n else 1.0
    return float(lo), float(hi)


def rate(outcomes: Values, triads: Clusters) -> Estimate:
    """`outcomes` [items] are 1, 0, or NaN where an item does not count."""
    estimate = mean(outcomes, triads, (0, 1))
    if not estimate.n:
        return estimate
    count = int(np.nansum(outcomes))
    lo, hi = exact_bounds(count, estimate.n)
    estimate = replace(estimate, count=count, exact_lo=lo, exact_hi=hi)
    if (estimate.clusters or 0) < 2:
        return estimate
    size = _effective_size(outcomes, triads)
    lo, hi = exact_bounds(count / estimate.n * size, size)
    return replace(estimate, triad_exact_lo=lo, triad_exact_hi=hi)


def _effective_size(outcomes: Values, triads: Clusters) -> float:
    """How many independent items the clustered ones are worth, after Korn and Graubard."""
    by_cluster = mean(outcomes, triads)
    items, clusters, share = by_cluster.n, by_cluster.clusters, by_cluster.value
    assert clusters
    assert share is not None
    assert by_cluster.triad_hi is not None
    if share in (0, 1):
        # Nothing shows how alike a cluster's items are, so a large one is worth no more than a triad.
        size = float(min(items, _TRIAD * clusters))
    else:
        variance = ((by_cluster.triad_hi - share) / t_multiple(clusters)) ** 2
        size = items / max(1, variance / (share * (1 - share) / (items - 1)))
    return size * (t_multiple(items) / t_multiple(clusters)) ** 2
