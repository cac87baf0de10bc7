"""Answers to a forced choice, counted: flips, and falling back on one letter whichever option it stands for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from kvsplice.stats.bootstrap import Values


@dataclass(frozen=True)
class Fallback:
    """Counts of items, by their answers in the two orders."""

    both_a: int
    both_b: int
    consistent: int
    tied: int


def letter_fallback(log_odds: Values) -> Fallback:
    """Count the items by their answers. `log_odds` [items, 2 orders] are for the first option.

    The first option is A in order 0 and B in order 1. An exact tie, which bf16 logits do give,
    is no answer, so it is counted apart.
    """
    as_a, as_b = log_odds.T
    return Fallback(
        both_a=int(((as_a > 0) & (as_b < 0)).sum()),
        both_b=int(((as_a < 0) & (as_b > 0)).sum()),
        consistent=int((as_a * as_b > 0).sum()),
        tied=int((as_a * as_b == 0).sum()),
    )


@dataclass(frozen=True)
class Flips:
    """How the answers to a forced choice changed between a baseline and a cell. A shift in nats need flip none."""

    n: int
    """The items that have an answer in every order of both."""
    to_first: int
    """Those that give the second option in every order of the baseline, and the first in every order of the cell."""
    to_second: int
    one_letter: int | None
    """Those that give one letter in both orders, in either of the two. None where only one order is asked."""


def flips(cell: Values, baseline: Values) -> Flips:
    """Each argument is [items, orders]: above 0 for the first option, below for the second, and NaN if missing."""
    present = ~np.isnan(cell + baseline).any(axis=1)
    cell, baseline = cell[present], baseline[present]
    one_letter = (cell.prod(axis=1) < 0) | (baseline.prod(axis=1) < 0)
    return Flips(
        n=len(cell),
        to_first=int(((cell > 0) & (baseline < 0)).all(axis=1).sum()),
        to_second=int(((cell < 0) & (baseline > 0)).all(axis=1).sum()),
        one_letter=int(one_letter.sum()) if cell.shape[1] == 2 else None,
    )
