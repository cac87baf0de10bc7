"""An audit's summary, and one case with its stale tokens drawn."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from kvsplice.formats import interval, number, with_interval
from kvsplice.terminal.output import literal, say, table
from kvsplice.terminal.results import print_check_summary


def print_audit(summary: Mapping[str, Any]) -> None:
    cases = summary["cases"]
    say(f"\nAudit of {summary['n']} cases. A flip is a greedy answer that differs from recompute's.\n", "bold")
    table(
        ("policy", "flips", "rate", "95% exact", "mean KL (nats)", "expected in text", "right choice", "stale tokens"),
        (
            (
                *(policy, _count(f["flips"]), number(f["flips"]["value"]), interval(f["flips"], kind="exact_")),
                *(
                    with_interval(f["kl"], "kl"),
                    _count(f["correct"]),
                    _count(f["choice_correct"]),
                    f"{f['stale_share']:.0%}",
                ),
            )
            for policy, f in summary["policies"].items()
        ),
    )
    table(
        ("case", "your edits", "template's", "smallest window that restores", "flipped by"),
        (
            (
                case["case"],
                case["user_edits"],
                case["template_edits"] or "",
                describe_window(case),
                ", ".join(case["flipped_by"]),
            )
            for case in cases
        ),
    )
    table(
        ("self-report", "policy", "n", "p(first option)", "log-odds", "mass"),
        (
            (
                p["probe"],
                p["policy"],
                p["log_odds"]["n"],
                number(p["probability"]["value"], "probability"),
                with_interval(p["log_odds"]),
                number(p["mass"]),
            )
            for p in summary["probes"]
        ),
    )
    if ignored := sum(case["tool_calls_ignored"] for case in cases):
        say(f"Note: this model's template leaves out the tool calls of {ignored} cases; it shows their results.")
    print_check_summary(summary["checks"])
    say(summary["caveat"], "dim")


def describe_window(case: Mapping[str, Any]) -> str:
    if case["smallest_window"] is None:
        return "none of those tried"
    return f"{case['smallest_window']}{' (a larger one flips)' if case['larger_window_flips'] else ''}"


def print_case(drawn: Mapping[str, Any]) -> None:
    say(f"{drawn['case']} under {drawn['policy']}. Stale tokens stand between ⟦ and ⟧.\n", "bold")
    stretches = (
        literal(f"⟦{s['text']}⟧", "black on yellow") if s["stale"] else literal(s["text"]) for s in drawn["stretches"]
    )
    Console().print(Text.assemble(*stretches), soft_wrap=True)
    table(
        ("changed by", "cached", "visible"),
        ((d["cause"], repr(d["cached"]), repr(d["visible"])) for d in drawn["differences"]),
    )
    table(
        ("policy", "stale tokens", "KL", "answer"),
        ((row["policy"], row["stale_tokens"], f"{row['kl']:.3f}", repr(row["text"])) for row in drawn["answers"]),
    )


def _count(estimate: Mapping[str, Any]) -> str:
    return f"{estimate['count']}/{estimate['n']}" if estimate["n"] else ""
