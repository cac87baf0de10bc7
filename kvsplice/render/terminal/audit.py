"""An audit's summary, and one case with its stale tokens drawn."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from kvsplice.render.audit_tables import audit_tables, case_table
from kvsplice.render.terminal.output import literal, say, table
from kvsplice.render.terminal.results import print_check_summary


def print_audit(summary: Mapping[str, Any]) -> None:
    cases = summary["cases"]
    say(f"\nAudit of {summary['n']} cases. A flip is a greedy answer that differs from recompute's.\n", "bold")
    for part in audit_tables(summary):
        table(*part)
    if ignored := sum(case["tool_calls_ignored"] for case in cases):
        say(f"Note: this model's template leaves out the tool calls of {ignored} cases; it shows their results.")
    print_check_summary(summary["checks"])
    say(summary["caveat"], "dim")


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
    table(*case_table(drawn))
