"""A figure with its uncertainty."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Estimate:
    """A figure with 95% intervals: `lo` and `hi` by item, and `triad_lo` and `triad_hi` by cluster.

    Rates also carry their `count` and exact bounds of both kinds. What is undefined is None.
    """

    n: int
    """How many items the figure rests on."""
    value: float | None = None
    lo: float | None = None
    hi: float | None = None
    triad_lo: float | None = None
    triad_hi: float | None = None
    count: int | None = None
    exact_lo: float | None = None
    exact_hi: float | None = None
    triad_exact_lo: float | None = None
    triad_exact_hi: float | None = None
    clusters: int | None = None
    """How many independent groups those items form."""

    @property
    def touches_zero(self) -> bool:
        """Also true where there is no interval."""
        return self.lo is None or self.hi is None or self.lo <= 0 <= self.hi

    def by_triad(self) -> Estimate:
        """The same figure, with the bounds by cluster in place of those by item."""
        return replace(
            self, lo=self.triad_lo, hi=self.triad_hi, exact_lo=self.triad_exact_lo, exact_hi=self.triad_exact_hi
        )

    def widest(self) -> Estimate:
        """The same figure, with the outer of each pair of bounds, so that what they show holds both ways."""
        return replace(
            self,
            lo=_outer(min, self.lo, self.triad_lo),
            hi=_outer(max, self.hi, self.triad_hi),
            exact_lo=_outer(min, self.exact_lo, self.triad_exact_lo),
            exact_hi=_outer(max, self.exact_hi, self.triad_exact_hi),
        )


def _outer(pick: Callable[[float, float], float], by_item: float | None, by_cluster: float | None) -> float | None:
    return None if by_item is None or by_cluster is None else pick(by_item, by_cluster)
