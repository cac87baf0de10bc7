"""An audit's summary, and one case with its stale tokens drawn."""

from __future__ import annotations

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from kvsplice.audit.case_tokens import CaseLayout, Stretch
from kvsplice.audit.results import AuditSummary, Gate
from kvsplice.render import audit_tables
from kvsplice.render.tables import TextTable, text_table
from kvsplice.render.terminal.output import literal, say, table
from kvsplice.render.terminal.results import print_check_summary

_WIDTH = 100
_LISTED_CASES = 12
_LISTED_EDITS = 6
# How many characters are kept at each end of folded text.
_CONTEXT = 80


def print_audit(summary: AuditSummary) -> None:
    say()
    if summary.gate:
        say_wrapped(_gate_sentence(summary.gate), "bold" if summary.gate.passed else "bold red")
    for sentence in audit_tables.findings(summary):
        say_wrapped(sentence, "bold")
    say()
    _table(audit_tables.harm_table(summary))
    for sentence in audit_tables.cautions(summary):
        say_wrapped(sentence, "yellow")
    say_wrapped(f"{audit_tables.LEGEND}\n", "dim")
    _table(audit_tables.detail_table(summary))
    worst_first = sorted(summary.cases, key=lambda case: (not case.harmed_by, not case.unknown_by, not case.flipped_by))
    _table(audit_tables.cases_table(worst_first[:_LISTED_CASES]))
    if summary.n > _LISTED_CASES:
        say(f"Those are the {_LISTED_CASES} worst of {summary.n:,} cases. `kvsplice export` gives them all.", "dim")
    _table(audit_tables.probe_table(summary))
    print_check_summary(summary.checks)
    say(summary.caveat, "dim")


def print_case(case: CaseLayout) -> None:
    expected = f" Expected: {' or '.join(map(repr, case.expected))}." if case.expected else ""
    say_wrapped(f"Case {case.case}.{expected}\n", "bold")
    _table(audit_tables.answer_table(case))
    for note in case.notes:
        say_wrapped(note, "yellow")
    edits = ((edit.cause, repr(_folded(edit.cached)), repr(_folded(edit.visible))) for edit in case.differences)
    header, rows = text_table(("changed by", "cached", "visible"), edits)
    _table(TextTable(header, rows[:_LISTED_EDITS]))
    if len(rows) > _LISTED_EDITS:
        say(f"Those are the first {_LISTED_EDITS} of {len(rows)} differences.\n", "dim")
    say_wrapped(f"Under {case.policy}, with stale tokens between ⟦ and ⟧. --json has the whole text.\n", "bold")
    listed = case.stretches[: 2 * _LISTED_EDITS + 1]
    _print(Text.assemble(*map(_drawn, listed)))
    if unlisted := len(case.stretches) - len(listed):
        say(f"… and {unlisted} more stretches.", "dim")


def say_wrapped(text: str, style: str = "", *, err: bool = False) -> None:
    _print(literal(text, style), err=err)


def _print(text: Text, *, err: bool = False) -> None:
    screen = Console(stderr=err)
    Console(stderr=err, width=min(screen.width, _WIDTH) if screen.is_terminal else _WIDTH).print(text)


def _gate_sentence(gate: Gate) -> str:
    if gate.over:
        return f"FAILED: the risk is over {gate.limit:g} under {', '.join(gate.over)}."
    return f"PASSED: no tested policy's risk is over {gate.limit:g}." if gate.passed else "FAILED: nothing was tested."


def _drawn(stretch: Stretch) -> Text:
    text = _folded(stretch.text)
    return literal(f"⟦{text}⟧", "black on yellow") if stretch.stale else literal(text)


def _folded(text: str) -> str:
    hidden = len(text) - 2 * _CONTEXT
    return text if hidden < _CONTEXT else f"{text[:_CONTEXT]} … {hidden:,} characters … {text[-_CONTEXT:]}"


def _table(content: TextTable) -> None:
    """Wraps the widest columns until the table fits."""
    cells = [[literal(cell) for cell in row] for row in content.rows]
    widths = [max(cell_len(str(cell)) for cell in column) for column in zip(content.header, *cells, strict=True)]
    widths = [min(width, _WIDTH) for width in widths]
    while sum(widths) + 2 * len(widths) > _WIDTH:
        widths[widths.index(max(widths))] -= 1
    table(content.header, [list(map(_wrapped, row, widths)) for row in cells])


def _wrapped(cell: Text, width: int) -> str:
    return "\n".join(line.plain.rstrip() for line in cell.wrap(Console(), width))
