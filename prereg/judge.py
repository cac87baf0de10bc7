"""Applies an entry's gates and rules to a bed's contrasts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kvsplice.prereg.conditions import Condition
from kvsplice.prereg.entry import Entry
from kvsplice.prereg.sentences import sentence_for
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
class Judgement:
    verdict: str
    meaning: str
    triad_verdict: str
    """The verdict that intervals over triads would give."""
    gates: list[GateOutcome]
    rules: list[RuleOutcome]
    predictions: dict[str, dict[str, str]] | None
    """Where the rules are rival accounts: by test, what each predicts, and under `result` what was found."""


def judge(entry: Entry, contrasts: Contrasts, *, n: int, lowest_mass: float | None, spliced: bool) -> Judgement:
    """The verdict, with the gates and rules behind it.

    `lowest_mass` is the smallest median answer mass in any cell of a primary probe, and `spliced`
    says whether the splice checks passed.
    """

    def decide(figures: Contrasts) -> tuple[str, str]:
        if not spliced:
            return INVALID, "A splice check failed, so no figure from this run can be trusted."
        if (usable := min(n, figures[entry.primary_contrast].n)) < entry.min_items:
            return TOO_FEW, f"A verdict takes at least {entry.min_items} items, and the primary contrast has {usable}."
        gates = _gates(entry, figures, lowest_mass)
        for gate in gates:
            if gate.fails_instrument:
                return FAILED, f'This readout failed the gate "{gate.name}", {_NO_EVIDENCE}'
        tests = _counted_tests(entry, gates)
        if entry.min_tests and len(tests) < entry.min_tests:
            return FAILED, f"Only {len(tests)} tests pass their controls, of {entry.min_tests} needed, {_NO_EVIDENCE}"
        shares = f" {_shares(tests, figures)}" if entry.min_tests else ""
        for rule in entry.rules:
            if all(condition.holds(figures) for condition in rule.when if condition.contrast in tests):
                return rule.verdict, sentence_for(entry, rule) + shares
        return INCONCLUSIVE, f"The instrument works, but the result meets none of the registered rules.{shares}"

    gates = _gates(entry, contrasts, lowest_mass)
    tests = _counted_tests(entry, gates)
    return Judgement(
        *decide(contrasts),
        triad_verdict=decide({name: estimate.by_triad() for name, estimate in contrasts.items()})[0],
        gates=gates,
        rules=[
            RuleOutcome(rule.verdict, *_outcomes([c for c in rule.when if c.contrast in tests], contrasts))
            for rule in entry.rules
        ],
        predictions=_predictions(entry, contrasts, tests) if entry.accounts else None,
    )


def _gates(entry: Entry, contrasts: Contrasts, lowest_mass: float | None) -> list[GateOutcome]:
    gates = [GateOutcome(gate.name, gate.withholds, *_outcomes(gate.when, contrasts)) for gate in entry.gates]
    if lowest_mass is None:
        return gates
    mass = ConditionOutcome(f"lowest median mass >= {entry.min_mass:g}", lowest_mass, lowest_mass >= entry.min_mass)
    return [GateOutcome("answers in the format asked", [], mass.passed, [mass]), *gates]


def _outcomes(conditions: list[Condition], contrasts: Contrasts) -> tuple[bool, list[ConditionOutcome]]:
    outcomes = [ConditionOutcome(str(c), c.observed(contrasts), c.holds(contrasts)) for c in conditions]
    return all(outcome.passed for outcome in outcomes), outcomes


def _counted_tests(entry: Entry, gates: list[GateOutcome]) -> list[str]:
    """The contrasts that the rules are judged on."""
    withheld = {name for gate in gates if entry.min_tests and not gate.passed for name in gate.withholds}
    named = dict.fromkeys(condition.contrast for rule in entry.rules for condition in rule.when)
    return [name for name in named if name not in withheld]


def _shares(tests: list[str], contrasts: Contrasts) -> str:
    values = ((name, contrasts[name].value) for name in tests)
    return f"Tests that count: {', '.join(f'{name} {value:.2f}' for name, value in values if value is not None)}."


def _predictions(entry: Entry, contrasts: Contrasts, counted: list[str]) -> dict[str, dict[str, str]]:
    """Per test, what each account predicts and what was found, read off the rules themselves."""
    tests: dict[str, dict[str, str]] = {}
    for rule in entry.rules:
        for name in dict.fromkeys(condition.contrast for condition in rule.when):
            conditions = [condition for condition in rule.when if condition.contrast == name]
            directions = {"yes" if condition.comparison.startswith(">") else "no" for condition in conditions}
            row = tests.setdefault(name, {"result": "unclear" if name in counted else "control failed"})
            row[rule.verdict] = directions.pop() if len(directions) == 1 else "partly"
            if row["result"] == "unclear" and all(condition.holds(contrasts) for condition in conditions):
                row["result"] = row[rule.verdict]
    return tests
