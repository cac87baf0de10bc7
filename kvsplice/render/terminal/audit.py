"""An audit's summary, and one case with its stale tokens drawn."""

from __future__ import annotations

from rich.console import Console
from rich.text import Text

from kvsplice.audit.case_tokens import CaseLayout, Stretch
from kvsplice.audit.results import AuditSummary, Gate
from kvsplice.render import audit_tables
from kvsplice.render.tables import text_table
from kvsplice.render.terminal.output import WIDTH, literal, say, table
from kvsplice.render.terminal.results import print_check_summary

LISTED_CASES = 12
_LISTED_EDITS = 6
# How many characters are kept at each end of folded text.
_CONTEXT = 80


def print_audit(summary: AuditSummary) -> None:
    say()
    print_gate(summary.gate)
    for sentence in audit_tables.findings(summary):
        say(sentence, "bold")
    say()
    table(*audit_tables.harm_table(summary))
    for sentence in audit_tables.cautions(summary):
        say(sentence, "yellow")
    say(f"{audit_tables.LEGEND}\n", "dim")
    table(*audit_tables.detail_table(summary))
    worst_first = sorted(
        summary.cases,
        key=lambda case: (not case.harmed_by, not case.unknown_by, not case.undecided_by, not case.flipped_by),
    )
    table(*audit_tables.cases_table(worst_first[:LISTED_CASES]))
    if summary.n > LISTED_CASES:
        say(f"Those are the {LISTED_CASES} worst of {summary.n:,} cases. `kvsplice export` gives them all.", "dim")
    table(*audit_tables.probe_table(summary))
    print_check_summary(summary.checks)
    say(summary.caveat, "dim")


def print_case(case: CaseLayout) -> None:
    expected = f" Expected: {' or '.join(map(repr, case.expected))}." if case.expected else ""
    say(f"Case {case.case}.{expected}\n", "bold")
    table(*audit_tables.answer_table(case))
    for note in case.notes:
        say(note, "yellow")
    edits = ((edit.cause, repr(_folded(edit.cached)), repr(_folded(edit.visible))) for edit in case.differences)
    header, rows = text_table(("changed by", "cached", "visible"), edits)
    table(header, rows[:_LISTED_EDITS])
    if len(rows) > _LISTED_EDITS:
        say(f"Those are the first {_LISTED_EDITS} of {len(rows)} differences.\n", "dim")
    say(f"Under {case.policy}, with stale tokens between ⟦ and ⟧. --json has the whole text.\n", "bold")
    listed = case.stretches[: 2 * _LISTED_EDITS + 1]
    console = Console()
    console.print(Text.assemble(*map(_drawn, listed)), width=min(console.width, WIDTH))
    if unlisted := len(case.stretches) - len(listed):
        say(f"… and {unlisted} more stretches.", "dim")


def print_gate(gate: Gate | None) -> None:
    if gate:
        say(_gate_sentence(gate), "bold" if gate.passed else "bold red")


def _gate_sentence(gate: Gate) -> str:
    if not gate.decided:
        return f"FAILED: nothing was {'decided' if gate.tested else 'tested'}."
    if gate.over:
        return f"FAILED: the risk is over {gate.limit:g} under {', '.join(gate.over)}."
    return f"PASSED: no tested policy's risk is over {gate.limit:g}."


def _drawn(stretch: Stretch) -> Text:
    text = _folded(stretch.text)
    return literal(f"⟦{text}⟧", "black on yellow") if stretch.stale else literal(text)


def _folded(text: str) -> str:
    hidden = len(text) - 2 * _CONTEXT
    return text if hidden < _CONTEXT else f"{text[:_CONTEXT]} … {hidden:,} characters … {text[-_CONTEXT:]}"
