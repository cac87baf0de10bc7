"""A bed's result as tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import astuple

from kvsplice.analysis.results import BedResult, ContrastResult, ReadoutResult
from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.base_rates import CellFigures
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.classify import CLASSES, STUDY_CLASSES
from kvsplice.beds.core.probes import Probe
from kvsplice.beds.core.stored_names import given_name
from kvsplice.stats.fallback import Flips
from kvsplice.views.document import TextTable, text_table
from kvsplice.views.formats import conditions, exact_note, interval, number, with_interval
from kvsplice.views.plain import describe_cell, describe_probe, measure_of, unit_words
from kvsplice.views.verdicts import labelled

Cells = Sequence[tuple[str, str, CellFigures]]

_CUT_HEADER = ("bed", "readout", "cut at the cap", "primary contrast", "on items with none cut", "on the others")

FLIP_COLUMNS = ("flipped in every order", "on one letter")
_MOST_PROBES = 3


def overview(results: Iterable[BedResult]) -> TextTable:
    rows = []
    for bed in results:
        for readout, result in bed.readouts.items():
            contrast = result.contrasts[result.primary_contrast]
            failed = "; ".join(gate.name for gate in result.gates if gate.fails_instrument)
            primary = f"{result.primary_contrast} = {with_interval(contrast, contrast.unit)}"
            registered = "" if result.registered_verdict == result.verdict else result.registered_verdict or ""
            cut = "".join(f"{cut.cut} of {cut.total}" for cut in result.cut if cut.what == "traces")
            figures = (primary, interval(contrast, contrast.unit, "triad_"), contrast.unit)
            rows.append((bed.name, readout, result.n, *figures, labelled(result), registered, failed, cut))
    header = ("bed", "readout", "n", "primary contrast", "by cluster", "unit", "verdict", "as registered")
    return text_table((*header, "failed gates", "cut traces"), rows)


def readout_tables(bed: BedResult, readout: str) -> list[TextTable]:
    """Per-cell figures, contrasts, cut texts and gates."""
    result = bed.readouts[readout]
    cells = [
        (given_name(probe), given_name(cell), figures)
        for probe, by_cell in result.cells.items()
        for cell, figures in by_cell.items()
    ]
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


def flips_table(result: ReadoutResult) -> TextTable:
    """Each planned comparison of a forced choice, beside what became of the answers themselves."""
    rows = (
        (name, c.label, number(c.value, c.unit) + unit_words(c.unit), *flip_counts(c.flips))
        for name, c in result.contrasts.items()
        if c.flips and c.flips.n and not c.post_hoc and name.endswith("_stated") == result.by_stated_answers
    )
    return text_table(("contrast", "", "value", *FLIP_COLUMNS), rows)


def flip_counts(flips: Flips) -> tuple[str, str]:
    """Under `FLIP_COLUMNS`. A flip towards the first option is up."""
    one_letter = "" if flips.one_letter is None else str(flips.one_letter)
    return f"{flips.to_first} up, {flips.to_second} down, of {flips.n}", one_letter


def cells_table(registered: Registered, readout: str, result: ReadoutResult) -> TextTable:
    """A row for each cell, and a column for each of the first few primary probes that have a figure by cell."""
    design = [probed for probed in registered.primary or registered.bed.design if _figure(result, readout, *probed)]
    probes = list(dict.fromkeys(probe for _, probe in design))[:_MOST_PROBES]
    cells = dict.fromkeys(cell for cell, probe in design if probe in probes)
    if not probes and result.n:
        cells = dict.fromkeys(cell for cell, _ in registered.bed.design)
    header = (f"{given_name(probe.name)}: {measure_of(probe.read_as(readout))}" for probe in probes)
    rows = (
        (given_name(cell.name), describe_cell(cell), *(_figure(result, readout, cell, probe) for probe in probes))
        for cell in cells
    )
    return text_table(("cell", "what the model is given", *header), rows)


def _figure(result: ReadoutResult, readout: str, cell: Cell, probe: Probe) -> str:
    figures = result.cells.get(probe.read_as(readout).name, {}).get(cell.name, CellFigures(n=0))
    if figures.visible:
        return f"{figures.visible.count} of {figures.visible.n}"
    if result.by_stated_answers and figures.traces:
        return f"stated in {figures.traces.stating_first} of {figures.traces.stating}"
    # A cell that applies to only some of the items cannot be set beside the others unmarked.
    fewer = f" (n = {figures.n})" * (figures.n < result.n)
    return number(figures.probability.value, "probability") + fewer if figures.probability else ""


def rules_table(registered: Registered, bed: BedResult) -> TextTable:
    """The verdicts that a bed can reach once its gates pass."""
    entry = registered.entry
    stated = entry.stated and any(result.by_stated_answers for result in bed.readouts.values())
    rules = [*entry.rules, *(entry.stated.rules if entry.stated and stated else ())]
    rows = ((rule.verdict, " and ".join(map(str, rule.when)), rule.meaning) for rule in rules)
    return text_table(("possible verdict", "rule", "meaning"), rows)


def probes_table(registered: Registered) -> TextTable:
    probes = dict.fromkeys(probed.probe for probed in registered.bed.design)
    return text_table(("probe", "asks"), ((given_name(p.name), describe_probe(p)) for p in probes))
