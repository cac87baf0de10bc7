"""How often the item and triad intervals cover the truth: `python -m benchmarks.coverage`."""

from __future__ import annotations

import numpy as np
from kvsplice.stats.bootstrap import mean

from kvsplice.render.tables import as_markdown, text_table

# How a question's own effect enters an item's contrast, as its original, edited and donor question.
LOADINGS = {"adds": (1, 1, 1), "cancels": (1, 0, -1)}


def coverage(items: int, effect: str, spread: float, runs: int = 2000) -> tuple[float, float]:
    """The shares of `runs` whose item and triad intervals hold the true mean, 0.

    Item noise has a standard deviation of 1, and the questions' effects one of `spread`.
    """
    generator, triads = np.random.default_rng(0), np.arange(items) // 3
    covered = np.zeros(2)
    for _ in range(runs):
        questions = generator.normal(0, spread, (items // 3, 3))
        shared = sum(weight * np.roll(questions, -role, axis=1) for role, weight in enumerate(LOADINGS[effect]))
        estimate = mean(np.ravel(shared) + generator.normal(size=items), triads)
        covered += [
            e.lo is not None and e.hi is not None and e.lo <= 0 <= e.hi for e in (estimate, estimate.by_triad())
        ]
    return covered[0] / runs, covered[1] / runs


if __name__ == "__main__":
    rows = [
        (items, effect if spread else "none", *(f"{share:.1%}" for share in coverage(items, effect, spread)))
        for items in (30, 120)
        for effect, spread in (("adds", 0), ("adds", 1), ("cancels", 1))
    ]
    print(as_markdown(text_table(("items", "shared-question effect", "item interval", "triad interval"), rows)), end="")
