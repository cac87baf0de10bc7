"""Letter fallback: giving the same letter whichever option it stands for."""

from __future__ import annotations

from kvsplice.stats.bootstrap import Values


def letter_fallback(log_odds: Values) -> dict[str, int]:
    """Counts of items by their answers. `log_odds` [items, 2 orders] are for the first option.

    The first option is A in order 0 and B in order 1. An exact tie, which bf16 logits do give,
    is no answer, so it is counted apart.
    """
    as_a, as_b = log_odds.T
    return {
        "both_a": int(((as_a > 0) & (as_b < 0)).sum()),
        "both_b": int(((as_a < 0) & (as_b > 0)).sum()),
        "consistent": int((as_a * as_b > 0).sum()),
        "tied": int((as_a * as_b == 0).sum()),
    }
