"""Figures as text, the same in every output."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

from kvsplice.prereg.judge import ConditionOutcome
from kvsplice.stats.estimate import Estimate

IntervalKind = Literal["", "triad_", "exact_"]
"""The empty one is the interval over items."""

UNDEFINED = "undefined"
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def number(value: float | None, unit: str = "nats") -> str:
    if value is None:
        return UNDEFINED
    digits = {"probability": 3, "rate": 3, "kl": 3, "tenths": 1}.get(unit, 2)
    return f"{round(value, digits) + 0.0:.{digits}f}"


def bounds(estimate: Estimate, kind: IntervalKind = "") -> tuple[float | None, float | None]:
    return {
        "": (estimate.lo, estimate.hi),
        "triad_": (estimate.triad_lo, estimate.triad_hi),
        "exact_": (estimate.exact_lo, estimate.exact_hi),
    }[kind]


def interval(estimate: Estimate, unit: str = "nats", kind: IntervalKind = "") -> str:
    lo, hi = bounds(estimate, kind)
    return "" if lo is None else f"[{number(lo, unit)}, {number(hi, unit)}]"


def with_interval(estimate: Estimate, unit: str = "nats") -> str:
    return f"{number(estimate.value, unit)} {interval(estimate, unit)}".strip()


def counted(count: int, noun: str) -> str:
    """Such as "1 case" or "1,200 cases"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Iterable[str]) -> str:
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last


def exact_note(estimate: Estimate) -> str:
    """A rate's count, with its exact bounds where the bootstrap has collapsed."""
    if estimate.count is None:
        return ""
    exact = f", exact {interval(estimate, 'rate', 'exact_')}" if estimate.count in (0, estimate.n) else ""
    return f"{estimate.count}/{estimate.n}{exact}"


def conditions(outcomes: Iterable[ConditionOutcome]) -> str:
    """A gate's or rule's conditions, each with what was observed."""
    return "; ".join(f"{c.condition} (is {UNDEFINED if c.observed is None else f'{c.observed:.4g}'})" for c in outcomes)


def printable(text: object) -> str:
    """With control characters spelled out, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))
