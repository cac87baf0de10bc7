"""Rates, with the exact bounds that stay honest at 0 and 1, where a bootstrap collapses."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from kvsplice.stats.bootstrap import Clusters, Values, mean
from kvsplice.stats.estimate import Estimate
from scipy.special import betaincinv


def exact_bounds(count: int, n: int) -> tuple[float, float]:
    """The two-sided 95% Clopper–Pearson interval."""
    lo = betaincinv(count, n - count + 1, 0.025) if count else 0.0
    hi = betaincinv(count + 1, n - count, 0.975) if count < n else 1.0
    return float(lo), float(hi)


def rate(outcomes: Values, triads: Clusters) -> Estimate:
    """`outcomes` [items] are 1, 0, or NaN where an item does not count."""
    estimate = mean(outcomes, triads)
    if not estimate.n:
        return estimate
    count = int(np.nansum(outcomes))
    lo, hi = exact_bounds(count, estimate.n)
    return replace(estimate, count=count, exact_lo=lo, exact_hi=hi)
