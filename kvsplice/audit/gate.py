"""The gate of `--fail-over`. It passes on evidence alone, so what was not tested never helps it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kvsplice.audit.tally import Tally

MIN_TESTED = 20


@dataclass(frozen=True)
class RiskGate:
    """The outcome of `--fail-over`."""

    limit: float
    passed: bool
    over: list[str]
    """The policies whose risk is over the limit, once each skipped case is counted as a risk too."""
    tested: bool
    decided: bool
    """Whether any tested answer was not undecided."""
    min_tested: int
    too_few: dict[str, int]
    """The policies with fewer than `min_tested` finished tests, and how many each has."""
    skipped: int
    stale: bool
    """Whether it fails because a server's log-probabilities show a stale cache."""


@dataclass(frozen=True)
class GateRule:
    """What a user asks of the gate."""

    limit: float
    min_tested: int = MIN_TESTED
    allow_stale: bool = False

    def apply(self, tallies: Mapping[str, Tally], skipped: int, *, is_stale: bool = False) -> RiskGate:
        """`tallies` are those of every policy that could be stale."""
        over = [name for name, tally in tallies.items() if tally.risk.n and _risk(tally, skipped) > self.limit]
        too_few = {name: tally.evidence for name, tally in tallies.items() if tally.evidence < self.min_tested}
        decided = any(tally.risk.n > tally.undecided for tally in tallies.values())
        stale = is_stale and not self.allow_stale
        return RiskGate(
            limit=self.limit,
            passed=decided and not (over or too_few or stale),
            over=over,
            tested=any(tally.risk.n for tally in tallies.values()),
            decided=decided,
            min_tested=self.min_tested,
            too_few=too_few,
            skipped=skipped,
            stale=stale,
        )


def _risk(tally: Tally, skipped: int) -> float:
    """A skipped case may be the very one that a stale cache breaks."""
    return ((tally.risk.count or 0) + skipped) / (tally.risk.n + skipped)
