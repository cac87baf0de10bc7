"""A choice that was asked in one or both orders of its options."""

from __future__ import annotations

import numpy as np
from kvsplice.stats.bootstrap import Values
from numpy.typing import ArrayLike
from scipy.special import expit


def mean_probability(log_odds: ArrayLike) -> Values:
    """The mean of the orders' probabilities, which is not the sigmoid of their mean log-odds.

    `log_odds` is [..., orders], and the result [...].
    """
    return np.asarray(expit(np.asarray(log_odds, dtype=float)).mean(axis=-1))
