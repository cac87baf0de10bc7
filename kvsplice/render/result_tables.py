"""The results of beds, sweeps and splice checks as tables of text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import astuple

from kvsplice.analysis.results import BedResult, ContrastResult, SweepResult
from kvsplice.beds.core.base_rates import CellFigures
from kvsplice.beds.core.classify import CLASSES, STUDY_CLASSES
from kvsplice.prereg.tolerances import CheckOutcome
from kvsplice.render.formats import conditions, exact_note, interval, number, with_interval
from kvsplice.render.plain import FLIP_COLUMNS, flip_counts
from kvsplice.render.tables import TextTable, text_table

Cells = Sequence[tuple[str, str, CellFigures]]


def overview(results: Iterable[BedResult]) -> TextTable:
    rows = []
    for bed in results:
        for readout, result in bed.readouts.items():
            contrast = result.contrasts[result.primary_contrast]
            failed = "; ".join(gate.name for gate in result.gates if gate.fails_instrument)
            primary = f"{result.primary_contrast} = {with_interval(contrast, contrast.unit)}"
            verdict = result.verdict + (" (exploratory)" if result.exploratory else "")
            registered = "" if result.registered_verdict == result.verdict else result.registered_verdict or ""
            cut = "".join(f"{cut.cut} of {cut.total}" for cut in result.cut if cut.what == "traces")
            figures = (primary, interval(contrast, contrast.unit, "triad_"), contrast.unit)
            rows.append((bed.name, readout, result.n, *figures, verdict, registered, failed, cut))
    header = ("bed", "readout", "n", "primary contrast", "by cluster", "unit", "verdict", "as registered")
    return text_table((*header, "failed gates", "cut traces"), rows)


def readout_tables(bed: BedResult, readout: str) -> list[TextTable]:
    """Per-cell figures, contrasts, cut texts and gates."""
    result = bed.readouts[readout]
    cells = [(probe, cell, figures) for probe, by_cell in result.cells.items() for cell, figures in by_cell.items()]
    coarse = (
        (cell, *(figures.study_classes[name] for name in STUDY_CLASSES))
        for probe, cell, figures in cells
        if probe == "vr" and figures.study_classes
    )
    traces = ((probe, cell, *astuple(figures.traces)) for probe, cell, figures in cells if figures.traces)
    contrasts = ((name, *_contrast(c, name == result.primary_contrast)) for name, c in result.contrasts.items())
    flips = ((name, *flip_counts(c.flips)) for name, c in result.contrasts.items() if c.flips)
    gates = (("pass" if gate.passed else "FAIL", gate.name, conditions(gate.conditions)) for gate in result.gates)
    tables = [
        _choices(cells),
        text_table(("probe", "cell", "traces", "cut", "state an answer", "the first", "are scored alike"), traces),
        _free_text(cells),
        text_table(("vr, in the study's classes", *STUDY_CLASSES), coarse),
        text_table(("contrast", "", "value", "unit", "95% by item", "by cluster", "n"), contrasts),
        text_table(("contrast", *FLIP_COLUMNS), flips),
        text_table(_CUT_HEADER[2:], (row[2:] for row in _cut_rows(bed, readout))),
        text_table(("", "gate", "conditions"), gates),
    ]
    return [table for table in tables if table.rows]


def cut_table(results: Iterable[BedResult]) -> TextTable:
    """For each finding, how many of its texts were cut, and what difference that makes."""
    findings = [(bed, readout) for bed in results for readout, result in bed.readouts.items() if result.is_finding]
    return text_table(_CUT_HEADER, (row for bed, readout in findings for row in _cut_rows(bed, readout)))


def check_table(outcomes: Iterable[CheckOutcome]) -> TextTable:
    rows = (("pass" if o.passed else "FAIL", o.label, f"{o.observed:.3g}", o.limit) for o in outcomes)
    return text_table(("", "splice check", "observed", "must be"), rows)


def sweep_table(sweep: SweepResult) -> TextTable:
    rows = (
        (s.family, s.name, s.stale_into_fresh.n, with_interval(s.stale_into_fresh), with_interval(s.fresh_into_stale))
        for s in sweep.sites
    )
    return text_table(("over", "part", "n", "share carried, stale into fresh", "share removed, fresh into stale"), rows)


_CUT_HEADER = ("bed", "readout", "cut at the cap", "primary contrast", "on items with none cut", "on the others")


def _cut_rows(bed: BedResult, readout: str) -> list[tuple[str, ...]]:
    result = bed.readouts[readout]
    whole = result.contrasts[result.primary_contrast]
    return [
        (
            *(bed.name, readout, f"{cut.cut} of {cut.total} {cut.what}", with_interval(whole, whole.unit)),
            *(f"{with_interval(part, whole.unit)}, n = {part.n}" for part in (cut.without, cut.within)),
        )
        for cut in result.cut
        if not whole.withheld
    ]


def _choices(cells: Cells) -> TextTable:
    rows = []
    for probe, cell, figures in cells:
        if figures.probability and figures.log_odds:
            letters = figures.fallback
            counts = (letters.both_a, letters.both_b, letters.tied) if letters else ("",) * 3
            cut = "" if figures.truncated is None else f"{figures.truncated:.0%}"
            means = (number(figures.probability.value, "probability"), with_interval(figures.log_odds))
            rows.append(
                (probe, cell, figures.n, *means, number(figures.mass), figures.first, figures.second, *counts, cut)
            )
    header = ("probe", "cell", "n", "p", "log-odds", "mass", "first", "second", "both A", "both B", "tied", "cut short")
    return text_table(header, rows)


def _free_text(cells: Cells) -> TextTable:
    given = [name for name in CLASSES if any(figures.classes and figures.classes[name] for _, _, figures in cells)]
    rows = []
    for probe, cell, figures in cells:
        if figures.classes and (visible := figures.visible):
            near = ", ".join(f"{count} {name}" for name, count in (figures.fuzzy or {}).items() if count)
            exact = f"exact {interval(visible, 'rate', 'exact_')}" if visible.count in (0, visible.n) else ""
            rows.append(
                (probe, cell, with_interval(visible, "rate"), exact, *(figures.classes[n] for n in given), near)
            )
    return text_table(("probe", "cell", "visible rate", "", *given, "of which reworded"), rows)


def _contrast(c: ContrastResult, primary: bool) -> list[object]:
    label = c.label + (" (primary)" if primary else " (post hoc)" if c.post_hoc else "")
    value = "withheld" if c.withheld else f"needs {c.needs}" if c.needs else number(c.value, c.unit)
    intervals = (interval(c, c.unit), interval(c, c.unit, "triad_"))
    return [label, value, c.unit, *intervals, exact_note(c) or c.n]
