"""Applies an entry's gates and rules to a bed's contrasts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kvsplice.prereg.conditions import Condition
from kvsplice.prereg.entry import Entry
from kvsplice.stats.estimate import Estimate

INVALID, TOO_FEW, FAILED, INCONCLUSIVE = "INVALID", "TOO-FEW-ITEMS", "INSTRUMENT-FAILED", "INCONCLUSIVE"
NOT_FINDINGS = (INVALID, TOO_FEW, FAILED)

Contrasts = Mapping[str, Estimate]


def judge(entry: Entry, contrasts: Contrasts, *, n: int, lowest_mass: float | None, spliced: bool) -> dict[str, Any]:
    """The verdict, with the gates and rules behind it.

    `lowest_mass` is the smallest median answer mass in any cell of a primary probe, and `spliced`
    says whether the splice checks passed.
    """

    def decide(figures: Contrasts) -> tuple[str, str]:
        if not spliced:
            return INVALID, "A splice check failed, so no figure from this run can be trusted."
        if (usable := min(n, figures[entry.primary_contrast].n)) < entry.min_items:
            return TOO_FEW, f"A verdict takes at least {entry.min_items} items, and the primary contrast has {usable}."
        for gate in _gates(entry, figures, lowest_mass):
            if not gate["passed"] and not gate["withholds"]:
                reason = f'This readout failed the gate "{gate["name"]}"'
                return FAILED, f"{reason}, so the figures are no evidence for either the cache or the record."
        for rule in entry.rules:
            if all(condition.holds(figures) for condition in rule.when):
                return rule.verdict, rule.meaning
        return INCONCLUSIVE, "The instrument works, but the result meets none of the registered rules."

    verdict, meaning = decide(contrasts)
    judgement = {
        "verdict": verdict,
        "meaning": meaning,
        "triad_verdict": decide({name: estimate.by_triad() for name, estimate in contrasts.items()})[0],
        "gates": _gates(entry, contrasts, lowest_mass),
        "rules": [{"verdict": rule.verdict, **_outcome(rule.when, contrasts)} for rule in entry.rules],
    }
    return {**judgement, "predictions": _predictions(entry, contrasts)} if entry.accounts else judgement


def _gates(entry: Entry, contrasts: Contrasts, lowest_mass: float | None) -> list[dict[str, Any]]:
    gates = [{"name": g.name, "withholds": g.withholds, **_outcome(g.when, contrasts)} for g in entry.gates]
    if lowest_mass is None:
        return gates
    passed = lowest_mass >= entry.min_mass
    condition = {"condition": f"lowest median mass >= {entry.min_mass:g}", "observed": lowest_mass, "passed": passed}
    return [
        {"name": "answers in the format asked", "withholds": [], "passed": passed, "conditions": [condition]},
        *gates,
    ]


def _outcome(conditions: list[Condition], contrasts: Contrasts) -> dict[str, Any]:
    rows = [{"condition": str(c), "observed": c.observed(contrasts), "passed": c.holds(contrasts)} for c in conditions]
    return {"passed": all(row["passed"] for row in rows), "conditions": rows}


def _predictions(entry: Entry, contrasts: Contrasts) -> dict[str, dict[str, str]]:
    """Per test, what each account predicts and what was found, read off the rules themselves."""
    tests: dict[str, dict[str, str]] = {}
    for rule in entry.rules:
        for condition in rule.when:
            answer = "yes" if condition.comparison.startswith(">") else "no"
            row = tests.setdefault(condition.contrast, {"result": "unclear"})
            row[rule.verdict] = answer
            if condition.holds(contrasts):
                row["result"] = answer
    return tests
