"""The parts of a document that simulated and live audits share."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from kvsplice.audit.gate import RiskGate
from kvsplice.audit.tally import Tally
from kvsplice.documents.document import Block, Details, Finding, Sentence, TextTable, headed, sentences, text_table
from kvsplice.documents.formats import counted, interval, number

NOT_TESTED = "not tested"
LISTED_CASES = 12
TALLY_COLUMNS = ("harmful", "harmless", "unknown", "undecided", "risk")
RISK = (
    "Risk is the share of tested cases that are harmful, unknown or undecided. Brackets hold its exact 95% interval, "
    "which takes cases from several conversations."
)
ONE_CONVERSATION = (
    "All the tested cases are from one conversation, so a risk has no interval, and says little about any other."
)


def audit_finding(gate: RiskGate | None, findings: list[str], cautions: list[str], *, tested: bool) -> Finding:
    gated = [Sentence(_gate_sentence(gate), "answer" if gate.passed else "alarm")] if gate else []
    lines = [*gated, *sentences(findings, "answer"), *sentences(cautions, "caution")]
    return Finding("finding" if tested else "no-finding", lines)


def tally_cells(tally: Tally) -> tuple[object, ...]:
    """Under `TALLY_COLUMNS`. The risk has its exact interval, where it has one."""
    risk = f"{number(tally.risk.value)} {interval(tally.risk, kind='exact_') or '(no interval)'}"
    return tally.harmful, tally.harmless, tally.unknown, tally.undecided, risk


def worst_cases(table: TextTable, where: str) -> list[Block]:
    """The first rows of a table of cases that has the worst first. `where` names what gives them all."""
    count = len(table.rows)
    if count <= LISTED_CASES:
        return headed("The cases, worst first", table)
    note = Sentence(f"Those are the {LISTED_CASES} worst of {count:,} cases. {where} gives them all.\n", "note")
    worst = replace(text_table(table.header, table.rows[:LISTED_CASES]), lists_cases=table.lists_cases)
    return headed("The cases, worst first", worst, note, Details("Every case", [table]))


def counted_cases(count: int) -> str:
    return counted(count, "case")


def _gate_sentence(gate: RiskGate) -> str:
    if not gate.decided:
        return f"FAILED: nothing was {'decided' if gate.tested else 'tested'}."
    if gate.passed:
        return f"PASSED: the risk is at most {gate.limit:g}, on {gate.min_tested} or more finished tests."
    reasons = []
    if gate.over:
        reason = f"the risk is over {gate.limit:g} under {', '.join(gate.over)}"
        if gate.skipped:
            reason += f", with {counted_cases(gate.skipped)} that --skip-bad left out counted as a risk"
        reasons.append(reason)
    if gate.stale:
        reasons.append("the cache is stale, which only --allow-stale accepts")
    if gate.too_few:
        counts = ", ".join(f"{name} has {count}" for name, count in gate.too_few.items())
        reasons.append(
            f"too little was tested. It takes {gate.min_tested} edits that are answered to the end (--min-tested), "
            f"and {counts}"
        )
    return f"FAILED: {'; and '.join(reasons)}."


def has_no_interval(tallies: Collection[Tally]) -> bool:
    return any(tally.risk.n and tally.risk.exact_hi is None for tally in tallies)


def on_settling(tallies: Collection[Tally]) -> list[str]:
    """What a judge has settled, and how to settle the rest."""
    judged, unknown = sum(tally.judged for tally in tallies), sum(tally.unknown for tally in tallies)
    notes = {
        f"Flips that your judge settled: {judged:,}.": judged,
        "To settle an unknown flip, rerun with --judge, or add the answer to its case's `expected`. "
        "No answer is measured again.": unknown,
    }
    return [note for note, applies in notes.items() if applies]
