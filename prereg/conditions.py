"""The conditions that gates and rules are written in, such as `lo(D) > 0`."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass

from kvsplice.stats.estimate import Estimate

_FIELDS = {"mean": "value", "lo": "lo", "hi": "hi", "exact_lo": "exact_lo", "exact_hi": "exact_hi", "n": "n"}
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(
    rf"\s*({'|'.join(_FIELDS)})\s*\(\s*(\w+)\s*\)\s*({'|'.join(_COMPARISONS)})\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*"
)
_AS_TYPESET = str.maketrans({"−": "-", "≥": ">=", "≤": "<="})


@dataclass(frozen=True)
class Condition:
    bound: str
    contrast: str
    comparison: str
    threshold: float

    @classmethod
    def parse(cls, text: object) -> Condition:
        match = _FORM.fullmatch(str(text).translate(_AS_TYPESET))
        if not match:
            raise ValueError(f"{text!r} is not a condition like 'lo(D) > 0.5' (bounds: {', '.join(_FIELDS)})")
        return cls(match[1], match[2], match[3], float(match[4]))

    def observed(self, contrasts: Mapping[str, Estimate]) -> float | None:
        value: float | None = getattr(contrasts[self.contrast], _FIELDS[self.bound])
        return value

    def holds(self, contrasts: Mapping[str, Estimate]) -> bool:
        """An undefined figure meets no condition."""
        value = self.observed(contrasts)
        return value is not None and bool(_COMPARISONS[self.comparison](value, self.threshold))

    def __str__(self) -> str:
        return f"{self.bound}({self.contrast}) {self.comparison} {self.threshold:g}"
