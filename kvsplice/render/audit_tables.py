"""An audit's results as tables of text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kvsplice.render.formats import interval, number, with_interval
from kvsplice.render.tables import TextTable, text_table

Figures = Mapping[str, Any]


def audit_tables(summary: Figures) -> list[TextTable]:
    """By policy, by case, and by self-report probe."""
    policies = (
        (
            *(policy, _count(f["flips"]), number(f["flips"]["value"]), interval(f["flips"], kind="exact_")),
            *(with_interval(f["kl"], "kl"), _count(f["correct"]), _count(f["choice_correct"])),
            f"{f['stale_share']:.0%}",
        )
        for policy, f in summary["policies"].items()
    )
    cases = (
        (case["case"], case["user_edits"], case["template_edits"] or "", _window(case), ", ".join(case["flipped_by"]))
        for case in summary["cases"]
    )
    probes = (
        (
            p["probe"],
            p["policy"],
            p["log_odds"]["n"],
            number(p["probability"]["value"], "probability"),
            with_interval(p["log_odds"]),
            number(p["mass"]),
        )
        for p in summary["probes"]
    )
    return [
        text_table(
            ("policy", "flips", "rate", "95% exact", "mean KL", "has expected", "right choice", "stale"), policies
        ),
        text_table(("case", "your edits", "template's", "smallest window that restores", "flipped by"), cases),
        text_table(("self-report", "policy", "n", "p", "log-odds", "mass"), probes),
    ]


def case_table(case: Figures) -> TextTable:
    rows = ((row["policy"], row["stale_tokens"], number(row["kl"], "kl"), repr(row["text"])) for row in case["answers"])
    return text_table(("policy", "stale tokens", "KL", "answer"), rows)


def _window(case: Figures) -> str:
    if case["smallest_window"] is None:
        return "none of those tried"
    return f"{case['smallest_window']}{' (a larger one flips)' if case['larger_window_flips'] else ''}"


def _count(estimate: Figures) -> str:
    return f"{estimate['count']}/{estimate['n']}" if estimate["n"] else ""
