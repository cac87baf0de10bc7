"""A server audit's cost and result."""

from __future__ import annotations

from kvsplice.audit.live.replay import Cost
from kvsplice.audit.live.results import ServerAudit
from kvsplice.render import server_audit_tables as tables
from kvsplice.render.terminal.audit import LISTED_CASES, print_gate
from kvsplice.render.terminal.output import say, table
from kvsplice.render.terminal.results import print_check_summary

_LISTED_FLIPS = 4


def print_replay_cost(cost: Cost, url: str, *, err: bool = False) -> None:
    stored = f" Cases already stored: {cost.stored_cases:,}." if cost.stored_cases else ""
    count = f"Up to {cost.requests:,}" if cost.requests else "0"
    say(f"{count} requests to {url}, one at a time, not counting retries.{stored}", err=err)


def print_server_audit(audit: ServerAudit) -> None:
    say(f"\n{audit.settings.served_model} at {audit.settings.url}, audited from {audit.started}\n")
    print_gate(audit.gate)
    for sentence in tables.findings(audit):
        say(sentence, "bold")
    say()
    table(*tables.comparison_table(audit))
    for sentence in tables.cautions(audit):
        say(sentence, "yellow")
    say(f"{tables.LEGEND}\n", "dim")
    cases = tables.worst_first(audit.cases)
    table(*tables.cases_table(cases[:LISTED_CASES]))
    if audit.n > LISTED_CASES:
        say(f"Those are the {LISTED_CASES} worst of {audit.n:,} cases. --json gives them all.\n", "dim")
    table(*tables.flips_table(cases[:_LISTED_FLIPS]))
    if audit.explanation:
        table(*tables.fit_table(audit.explanation))
        say(tables.FIT_LEGEND, "dim")
        if audit.explanation.fits or audit.explanation.checks.failed:
            print_check_summary(audit.explanation.checks)
    if not (audit.explanation and audit.explanation.policy):
        say(tables.CAVEAT, "dim")
