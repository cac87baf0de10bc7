"""A bed's result as tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import astuple
from typing import NamedTuple

from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.base_rates import CellFigures
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.classify import CLASSES, STUDY_CLASSES
from kvsplice.beds.core.probes import FreeText, Greedy
from kvsplice.beds.core.stored_names import given_name
from kvsplice.documents.document import TextTable, text_table
from kvsplice.documents.formats import conditions, exact_note, interval, number, with_interval
from kvsplice.stats.fallback import Flips
from kvsplice.study.documents.plain import describe_cell, describe_probe, measure_of, unit_words
from kvsplice.study.documents.verdicts import labelled
from kvsplice.study.results import BedResult, ContrastResult, ReadoutResult, TermFigure

Cells = Sequence[tuple[str, str, CellFigures]]

_CUT_HEADER = ("bed", "readout", "cut at the cap", "primary contrast", "on items with none cut", "on the others")

FLIP_COLUMNS = ("flipped in every order", "on one letter")
_MOST_COLUMNS = 4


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
        text_table(("contrast", "", "worked out", "value", "unit", "95% by item", "by cluster", "n"), contrasts),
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
    return [label, worked_out(c), value, c.unit, *intervals, exact_note(c) or c.n]


def contrasts_table(result: ReadoutResult) -> TextTable:
    """The primary contrast and each planned comparison of a forced choice, with what became of the answers."""
    rows = []
    for name, c in result.contrasts.items():
        flips = c.flips if c.flips and c.flips.n else None
        is_planned = not c.post_hoc and name.endswith("_stated") == result.by_stated_answers
        if (flips and is_planned) or (name == result.primary_contrast and c.value is not None):
            value = number(c.value, c.unit) + unit_words(c.unit)
            rows.append((name, c.label, worked_out(c), value, *(flip_counts(flips) if flips else ("", ""))))
    return text_table(("contrast", "", "worked out", "value", *FLIP_COLUMNS), rows)


def worked_out(contrast: ContrastResult) -> str:
    """The figures that give a contrast, such as "0.881 − 0.034". A rate's are its count and its items."""
    if contrast.count is not None:
        return f"{contrast.count} ÷ {contrast.n}"
    if contrast.over:
        return f"({_signed_sum(contrast.terms)}) ÷ ({_signed_sum(contrast.over)})"
    return _signed_sum(contrast.terms) if len(contrast.terms) > 1 else ""


def _signed_sum(terms: Sequence[TermFigure]) -> str:
    words: list[str] = []
    for term in terms:
        figure = number(term.value, "nats" if term.measure == "log_odds" else "probability")
        if words:
            words += ["+" if term.sign > 0 else "−", f"({figure})" if figure.startswith("-") else figure]
        else:
            words.append(figure)
    return " ".join(words)


def flip_counts(flips: Flips) -> tuple[str, str]:
    """Under `FLIP_COLUMNS`. A flip towards the first option is up."""
    one_letter = "" if flips.one_letter is None else str(flips.one_letter)
    return f"{flips.to_first} up, {flips.to_second} down, of {flips.n}", one_letter


class Heading(NamedTuple):
    """A column of the table of cells: one measure of some probes, which are named as they are read."""

    probes: tuple[str, ...]
    measure: str


def cells_table(registered: Registered, readout: str, result: ReadoutResult) -> TextTable:
    """A row for each cell. Its columns are what the primary contrast measures, and then the primary probes' rates."""
    design = registered.bed.design_for(readout)
    probes = {probe.name: probe for _, probe in design}
    primary = result.contrasts[result.primary_contrast]
    terms = {(Heading(tuple(t.probes), t.measure), t.cell): t for t in (*primary.terms, *primary.over) if t.cell}
    headings = list(dict.fromkeys(heading for heading, _ in terms))
    for probe in dict.fromkeys(probe.read_as(readout) for _, probe in registered.primary or design):
        usual = Heading((probe.name,), "visible" if isinstance(probe, FreeText) else "probability")
        if usual not in headings and len(headings) < _MOST_COLUMNS:
            headings.append(usual)

    def figure(heading: Heading, cell: Cell) -> str:
        if term := terms.get((heading, cell.name)):
            is_count = (
                isinstance(probes[heading.probes[0]], Greedy)
                and len(heading.probes) == 1
                and len(probes[heading.probes[0]].orders) == 1
            )
            return _written(term.value, heading.measure, primary.n, result.n, is_count=is_count)
        return _cell_figure(result, heading, cell)

    def title(heading: Heading) -> str:
        first, count = probes[heading.probes[0]], len(heading.probes)
        named = given_name(first.name).removesuffix("_words") if count == 1 else f"mean of {count} probes"
        return f"{named}: {measure_of(first, heading.measure)}"

    figures = {cell: [figure(heading, cell) for heading in headings] for cell, _ in design}
    rows = ((given_name(cell.name), describe_cell(cell), *of_cell) for cell, of_cell in figures.items() if any(of_cell))
    return text_table(("cell", "what the model is given", *map(title, headings)), rows)


def _cell_figure(result: ReadoutResult, heading: Heading, cell: Cell) -> str:
    """Over all the cell's items. It is empty where the cell has no such figure."""
    figures = result.cells[heading.probes[0]].get(cell.name)
    if figures is None or len(heading.probes) > 1:
        return ""
    if figures.classes and heading.measure in figures.classes:
        return f"{figures.classes[heading.measure]} of {sum(figures.classes.values())}"
    if result.by_stated_answers and figures.traces and heading.measure == "probability":
        return f"stated in {figures.traces.stating_first} of {figures.traces.stating}"
    means = {"probability": figures.probability, "log_odds": figures.log_odds, "answers": figures.stated}
    mean = means.get(heading.measure)
    return _written(mean.value, heading.measure, mean.n, result.n) if mean and mean.value is not None else ""


def _written(value: float, measure: str, n: int, all_items: int, *, is_count: bool = False) -> str:
    if is_count:
        return f"{round(value * n)} of {n}"
    # A figure of only some of the items cannot be set beside the others unmarked.
    fewer = f" (n = {n})" if n < all_items else ""
    return number(value, "nats" if measure == "log_odds" else "probability") + fewer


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
