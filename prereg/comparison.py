"""The registered comparison of cache policies on the built-in suite."""

from __future__ import annotations

from functools import cache

from kvsplice.prereg.document import REGISTRY, Prose, RegistryFile
from pydantic import Field

# Its key in a manifest. No bed's name has a space.
COMPARISON = "audit suite"


class ComparisonPlan(RegistryFile):
    """Which policies are compared on which cases, and the rule that picks one. `suite.toml` explains the fields."""

    hypothesis: Prose
    seen_beforehand: Prose
    cases: str
    policies: list[str]
    layout: str
    moved_keys: str
    min_cases: int = Field(ge=1)
    min_right: float = Field(gt=0, le=1)
    priors: dict[str, dict[str, float]]


@cache
def read_comparison_plan() -> ComparisonPlan:
    return ComparisonPlan.read(REGISTRY / "suite.toml")
