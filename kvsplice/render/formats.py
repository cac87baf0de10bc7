"""Figures as text, the same in every output."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from kvsplice.stats.estimate import Estimate

UNDEFINED = "undefined"


def number(value: float | None, unit: str = "nats") -> str:
    if value is None:
        return UNDEFINED
    digits = {"probability": 3, "rate": 3, "kl": 3, "tenths": 1}.get(unit, 2)
    return f"{round(value, digits) + 0.0:.{digits}f}"


def interval(estimate: Estimate | Mapping[str, Any], unit: str = "nats", kind: str = "") -> str:
    """`kind` is empty for the item interval, or "triad_" or "exact_"."""
    estimate = asdict(estimate) if isinstance(estimate, Estimate) else estimate
    lo, hi = estimate.get(f"{kind}lo"), estimate.get(f"{kind}hi")
    return "" if lo is None else f"[{number(lo, unit)}, {number(hi, unit)}]"


def with_interval(estimate: Estimate | Mapping[str, Any], unit: str = "nats") -> str:
    estimate = asdict(estimate) if isinstance(estimate, Estimate) else estimate
    return f"{number(estimate['value'], unit)} {interval(estimate, unit)}".strip()


def exact_note(estimate: Mapping[str, Any]) -> str:
    """A rate's count, with its exact bounds where the bootstrap has collapsed."""
    if estimate.get("count") is None:
        return ""
    exact = f", exact {interval(estimate, 'rate', 'exact_')}" if estimate["count"] in (0, estimate["n"]) else ""
    return f"{estimate['count']}/{estimate['n']}{exact}"


def conditions(outcome: Mapping[str, Any]) -> str:
    """A gate's or rule's conditions, each with what was observed."""
    observed = [UNDEFINED if c["observed"] is None else f"{c['observed']:.4g}" for c in outcome["conditions"]]
    return "; ".join(f"{c['condition']} (is {seen})" for c, seen in zip(outcome["conditions"], observed, strict=True))


def sweep_sentences(sweep: Mapping[str, Any]) -> list[str]:
    """What a sweep found, beyond its table of shares."""
    sentences = [
        f"Exploratory, on {sweep['n']} items, by {sweep['method']}.",
        f"The full effect, off_cached − off_recomputed, is {with_interval(sweep['full_effect'])} nats.",
    ]
    for way, band in sweep["smallest_band"].items() if any(s["family"] == "layers" for s in sweep["sites"]) else ():
        found = "none of those tried"
        if band:
            shares = f"{number(band['chosen_on']['value'])} where chosen, {with_interval(band['held_out'])} held out"
            found = f"{band['name']} ({shares}), {'confirmed' if band['confirmed'] else 'not confirmed'}"
        sentences.append(f"Smallest band with most of the effect, {way.replace('_', ' ')}: {found}.")
    return sentences
