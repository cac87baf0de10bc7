"""Letter fallback: giving the same letter whichever option it stands for."""

from __future__ import annotations

from dataclasses import dataclass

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
