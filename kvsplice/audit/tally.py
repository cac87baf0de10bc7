"""What simulated and live audits share: an answer's outcome, and a tally of outcomes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kvsplice.audit.scoring import Harm
from kvsplice.stats.bootstrap import Clusters, Values
from kvsplice.stats.estimate import Estimate
from kvsplice.stats.rates import rate

OUTCOMES = ("harmful", "unknown", "undecided", "harmless", "none")
"""From the worst."""
BAD_FLIPS = ("harmful", "unknown")


@dataclass(frozen=True)
class AnswerOutcome:
    """One answer, against the reference answer of its case."""

    harm: Harm | None
    """None unless it is a flip."""
    undecided: bool
    """Whether the two agree only as far as they go, or say nothing."""
    cut: bool
    """Whether either answer was cut, so that only their starts were compared."""
    is_test: bool
    """Whether its request edited what the cache held, and that cache was read. Any other counts only for a bad flip."""
    judged_by: str | None
    """The user's judge, if its verdict is what `harm` gives."""

    @property
    def name(self) -> str:
        """One of `OUTCOMES`."""
        return self.harm or ("undecided" if self.undecided else "none")


@dataclass(frozen=True)
class Tally:
    """One kind of answer against the reference, over the cases that tested it.

    Intervals count each conversation as one cluster, so there are none where the cases are all of one.
    """

    flips: Estimate
    harmful: int
    harmless: int
    unknown: int
    """These three add up to the flips."""
    undecided: int
    risk: Estimate
    """The rate of cases that are harmful, unknown or undecided."""
    cut: int
    evidence: int
    """How many cases were tests, and were answered to the end. The gate asks for enough of these."""
    judged: int
    """How many flips a user's judge settled."""

    @classmethod
    def of(cls, outcomes: Sequence[AnswerOutcome], conversations: Sequence[str | int], **more: Any) -> Self:
        """`more` are the fields that a subclass adds."""
        counts = Counter(outcome.name for outcome in outcomes)
        return cls(
            flips=over_cases(rate, (outcome.harm is not None for outcome in outcomes), conversations),
            harmful=counts["harmful"],
            harmless=counts["harmless"],
            unknown=counts["unknown"],
            undecided=counts["undecided"],
            risk=over_cases(rate, (outcome.name not in ("harmless", "none") for outcome in outcomes), conversations),
            cut=sum(outcome.cut for outcome in outcomes),
            evidence=sum(outcome.is_test and not (outcome.cut or outcome.undecided) for outcome in outcomes),
            judged=sum(outcome.judged_by is not None for outcome in outcomes),
            **more,
        )


def over_cases(
    statistic: Callable[[Values, Clusters], Estimate],
    values: Iterable[float | None],
    conversations: Sequence[str | int],
) -> Estimate:
    """Without those whose value is None. The interval holds both by case and by conversation."""
    clusters = np.unique([str(name) for name in conversations], return_inverse=True)[1]
    return statistic(np.array(list(values), dtype=float), clusters).widest()
