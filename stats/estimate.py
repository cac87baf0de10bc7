"""A figure with its uncertainty."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Estimate:
    """`lo` and `hi` come from resampling items. Every field but `n` is None where it is undefined.

    Rates also carry their `count` and exact bounds.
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

    @property
    def touches_zero(self) -> bool:
        """Also true where there is no interval."""
        return self.lo is None or self.hi is None or self.lo <= 0 <= self.hi

    def by_triad(self) -> Estimate:
        """The same figure, with the triad interval in place of the item interval."""
        return replace(self, lo=self.triad_lo, hi=self.triad_hi)
