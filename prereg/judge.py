"""Applies an entry's gates and rules to a bed's contrasts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kvsplice.prereg.entry import Condition, Entry, StatedPlan
from kvsplice.stats.estimate import Estimate

INVALID, TOO_FEW, FAILED, INCONCLUSIVE = "INVALID", "TOO-FEW-ITEMS", "INSTRUMENT-FAILED", "INCONCLUSIVE"
NOT_FINDINGS = (INVALID, TOO_FEW, FAILED)

_NO_EVIDENCE = "so the figures are no evidence for either the cache or the record."

Contrasts = Mapping[str, Estimate]


@dataclass(frozen=True)
class ConditionOutcome:
    condition: str
    observed: float | None
    passed: bool


@dataclass(frozen=True)
class GateOutcome:
    name: str
    withholds: list[str]
    """The contrasts that a failure hides. If there are none, a failure fails the instrument."""
    passed: bool
    conditions: list[ConditionOutcome]

    @property
    def fails_instrument(self) -> bool:
        return not self.passed and not self.withholds


@dataclass(frozen=True)
class RuleOutcome:
    verdict: str
    passed: bool
    conditions: list[ConditionOutcome]


@dataclass(frozen=True)
class Evidence:
    """All that a verdict depends on, beside its entry."""

    contrasts: Contrasts
    n: int
    spliced: bool
    """Whether the splice checks passed."""
    lowest_mass: float | None = None
    """The smallest median answer mass in any cell of a primary probe."""


@dataclass(frozen=True)
class Ruling:
    verdict: str
    meaning: str
    gates: list[GateOutcome]
    rules: list[RuleOutcome]


def stated_plan(entry: Entry, contrasts: Contrasts) -> StatedPlan | None:
    """The entry's plan for the answers that traces state, if these figures call for it."""
    return entry.stated if entry.stated and all(c.holds(contrasts) for c in entry.stated.when) else None


def judge(entry: Entry, evidence: Evidence) -> Ruling:
    """The verdict, with the gates and rules behind it. Conditions read `lo` and `hi`, whichever kind those are."""
    plan = stated_plan(entry, evidence.contrasts) or entry
    gates = [GateOutcome(g.name, g.withholds, *_outcomes(g.when, evidence.contrasts)) for g in plan.gates]
    if (mass := evidence.lowest_mass) is not None:
        enough = ConditionOutcome(f"lowest median mass >= {entry.min_mass:g}", mass, mass >= entry.min_mass)
        gates.insert(0, GateOutcome("answers in the format asked", [], enough.passed, [enough]))
    withheld = {name for gate in gates if entry.min_tests and not gate.passed for name in gate.withholds}
    tests = [name for name in dict.fromkeys(c.contrast for r in plan.rules for c in r.when) if name not in withheld]
    rules = [
        RuleOutcome(rule.verdict, *_outcomes([c for c in rule.when if c.contrast in tests], evidence.contrasts))
        for rule in plan.rules
    ]
    if obstacle := _obstacle(entry, plan, evidence, gates, len(tests)):
        return Ruling(*obstacle, gates, rules)
    met = ((rule.verdict, rule.meaning) for rule, outcome in zip(plan.rules, rules, strict=True) if outcome.passed)
    verdict, meaning = next(
        met, (INCONCLUSIVE, "The instrument works, but the result meets none of the registered rules.")
    )
    return Ruling(verdict, meaning + (_shares(tests, evidence.contrasts) if entry.min_tests else ""), gates, rules)


def _obstacle(
    entry: Entry, plan: Entry | StatedPlan, evidence: Evidence, gates: list[GateOutcome], tests: int
) -> tuple[str, str] | None:
    """The verdict and its meaning, if the rules are not reached."""
    if not evidence.spliced:
        return INVALID, "A splice check failed, so no figure from this run can be trusted."
    primary, failed = evidence.contrasts[plan.primary_contrast], [gate for gate in gates if gate.fails_instrument]
    # Items whose traces state nothing are a fault of the instrument, which more items would not mend.
    usable = evidence.n if failed and plan is not entry else min(evidence.n, primary.n)
    if usable < entry.min_items:
        return TOO_FEW, f"A verdict takes at least {entry.min_items} items, and the primary contrast has {usable}."
    if entry.by_cluster and primary.clusters == 1:
        return TOO_FEW, "Shared questions link all the items into one cluster, so they are worth one independent item."
    if failed:
        return FAILED, f"This readout failed {_named(failed)}, {_NO_EVIDENCE}"
    if entry.min_tests and tests < entry.min_tests:
        unmet = _named([gate for gate in gates if not gate.passed])
        return FAILED, f"Only {tests} of the {entry.min_tests} tests needed are left by {unmet}, {_NO_EVIDENCE}"
    return None


def _named(gates: list[GateOutcome]) -> str:
    return f"the gate{('s' if len(gates) != 1 else '')} " + " and ".join(f'"{gate.name}"' for gate in gates)


def _outcomes(conditions: list[Condition], contrasts: Contrasts) -> tuple[bool, list[ConditionOutcome]]:
    outcomes = [ConditionOutcome(str(c), c.observed(contrasts), c.holds(contrasts)) for c in conditions]
    return all(outcome.passed for outcome in outcomes), outcomes


def _shares(tests: list[str], contrasts: Contrasts) -> str:
    values = ((name, contrasts[name].value) for name in tests)
    return f" Tests that count: {', '.join(f'{name} {value:.2f}' for name, value in values if value is not None)}."
