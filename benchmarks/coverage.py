"""How often the intervals by item and by cluster cover the truth: `python -m benchmarks.coverage`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from kvsplice.stats.bootstrap import mean
from kvsplice.stats.rates import rate
from scipy.special import ndtri

from kvsplice.documents.document import as_markdown, text_table

# How a question's own effect enters an item's contrast, as its original, edited and donor question.
LOADINGS = {"none": (0, 0, 0), "adds": (1, 1, 1), "cancels": (1, 0, -1)}
RATE = 0.1


class Coverage(NamedTuple):
    by_item: float
    by_cluster: float
    exact_by_item: float
    exact_by_cluster: float


def coverage(items: int, effect: str, runs: int = 2000) -> Coverage:
    """The shares of `runs` whose intervals hold the true mean, 0, and whose exact bounds hold the true rate.

    Item noise and the questions' effects each have a standard deviation of 1. The rate is that of the lowest values.
    """
    generator, triads = np.random.default_rng(0), np.arange(items) // 3
    threshold = ndtri(RATE) * np.sqrt(1 + np.square(LOADINGS[effect]).sum())
    covered = np.zeros(4)
    for _ in range(runs):
        questions = generator.normal(size=(items // 3, 3))
        shared = sum(weight * np.roll(questions, -role, axis=1) for role, weight in enumerate(LOADINGS[effect]))
        values = np.ravel(shared) + generator.normal(size=items)
        average, share = mean(values, triads), rate((values < threshold).astype(float), triads)
        covered[:2] += [_holds(e.lo, 0, e.hi) for e in (average, average.by_triad())]
        covered[2:] += [_holds(e.exact_lo, RATE, e.exact_hi) for e in (share, share.by_triad())]
    return Coverage(*covered / runs)


def _holds(lo: float | None, truth: float, hi: float | None) -> bool:
    return lo is not None and hi is not None and lo <= truth <= hi


if __name__ == "__main__":
    rows = [(n, effect, *(f"{share:.1%}" for share in coverage(n, effect))) for n in (30, 120) for effect in LOADINGS]
    header = ("items", "shared effect", "mean, by item", "mean, by cluster", "rate, by item", "rate, by cluster")
    print(as_markdown(text_table(header, rows)), end="")
