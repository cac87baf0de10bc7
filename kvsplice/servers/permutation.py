"""Two permutation tests of whether answers depend on words that the server was no longer shown.

On a sound server they cannot, and the words come in random order. So every reordering of the words is as likely to
fit the answers as the true one, whatever the model, its rounding or its batching.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Orders = NDArray[np.intp]
Floats = NDArray[np.float64]

PERMUTATIONS = 99_999
# A server with several slots may answer from a conversation that ended a few trials ago.
LAGS = range(5)
_FIRST_BATCH, _LARGEST_BATCH_CELLS = 200, 2**20
# Once this many orders fit as well, p cannot end under .0005, and more of them would only refine it.
_ENOUGH_MATCHES = 50
_TIE = 1e-9


def p_value(statistic: Callable[[Orders], Floats], trials: int, rng: np.random.Generator) -> float:
    """The share of orders, the true one included, whose statistic is at least the true order's.

    `statistic` maps orders [batch, trials] to values [batch].
    """
    identity = np.arange(trials)
    observed = statistic(identity[None])[0]
    drawn = matches = 0
    while drawn < PERMUTATIONS and matches < _ENOUGH_MATCHES:
        batch = min(max(_FIRST_BATCH, drawn), _LARGEST_BATCH_CELLS // trials, PERMUTATIONS - drawn)
        orders = rng.permuted(np.tile(identity, (batch, 1)), axis=1)
        matches += int((statistic(orders) >= observed - _TIE).sum())
        drawn += batch
    return (matches + 1) / (drawn + 1)


def leak_counts(names: NDArray[np.bool_], orders: Orders) -> NDArray[np.intp]:
    """How many answers name the word hidden `lag` trials before, as [lags, batch].

    `names` [answers, words] says whether a trial's answer names a trial's word.
    """
    trials = len(names)
    return np.stack([names[np.arange(lag, trials), orders[:, : trials - lag]].sum(axis=1) for lag in LAGS])


def text_p(names: NDArray[np.bool_], rng: np.random.Generator) -> float:
    """By the most leaks at any lag. A trial's own word wins ties, as the likeliest to leak."""
    bonus = np.array([[0.5 if lag == 0 else 0.0] for lag in LAGS])
    return p_value(lambda orders: (leak_counts(names, orders) + bonus).max(axis=0), len(names), rng)


def standardised(columns: Floats) -> Floats:
    """`columns` [trials, tokens] with mean 0 and length 1, and 0 where a value is NaN."""
    centred = np.nan_to_num(columns - np.nanmean(columns, axis=0))
    unit: Floats = centred / np.linalg.norm(centred, axis=0)
    return unit


def log_prob_p(columns: Floats, kinds: NDArray[np.bool_], rng: np.random.Generator) -> float:
    """By the correlations between each token's log-probability and the word's kind.

    Their fourth powers are summed, which notices both one token that moves far and many that move a little.
    """
    unit, signs = standardised(columns), kinds.astype(np.float64)
    return p_value(lambda orders: np.square(np.square(signs[orders] @ unit)).sum(axis=1), len(kinds), rng)
