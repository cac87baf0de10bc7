"""Cells, probes and readouts in plain words, for the terminal and the report alike."""

from __future__ import annotations

from kvsplice.analysis.results import BedResult, ReadoutResult
from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.base_rates import CellFigures
from kvsplice.beds.core.bed import Bed
from kvsplice.beds.core.cells import Cell, ImprobableCell, PrimedCell, RepeatCell, StaleQuestionCell
from kvsplice.beds.core.direction import BandCell, SteeredCell
from kvsplice.beds.core.probes import Answers, Choice, Distant, FreeText, Padded, Probe, Surprisal, Thinking
from kvsplice.beds.core.reasoning import Reasoned
from kvsplice.render.formats import number, with_interval
from kvsplice.render.tables import TextTable, text_table

READOUTS = {"letters": "A or B, in both orders", "words": "Yes or No", "text": "free text"}
_UNITS = {"nats": " nats", "probability": " in probability", "rate": " of items"}
_MOST_PROBES = 3


def short_name(stored: str) -> str:
    """A custom cell's or probe's name, without the digest of its definition."""
    return stored.partition("@")[0]


def describe_cell(cell: Cell) -> str:
    return f"{cell.visible} text shown, {_describe_cache(cell)}"


def is_stale(cell: Cell) -> bool:
    """Whether the cache is other than the visible text alone would give."""
    return cell.visible != cell.source or isinstance(cell, SteeredCell)


def _describe_cache(cell: Cell) -> str:
    fresh = cell.visible == cell.source
    cache = "fresh cache" if fresh else f"stale cache from the {cell.source}{' text' * (cell.source == 'edited')}"
    match cell:
        case RepeatCell():
            return "cache from a request to repeat the reply"
        case StaleQuestionCell():
            return f"only the question's own cache from the {cell.source}"
        case ImprobableCell():
            return f"{cache}, with an improbably worded reply"
        case PrimedCell():
            return f"{cache}, after {'a visible' if fresh else 'a hidden'} exchange that quotes the reply"
        case BandCell():
            return f"stale values from the {cell.source} in band {cell.band} of the layers only"
        case SteeredCell():
            vector = "a random vector" if cell.random else "the fitted vector"
            return f"{cache}, with {vector} {'added' if cell.scale > 0 else 'taken away'}"
    # A subclass's roles do not say all that it does to the cache.
    return cache if type(cell) is Cell else "with a cache of this bed's own design"


def describe_probe(probe: Probe) -> str:
    """What is asked, with any placeholders unfilled."""
    match probe:
        case Surprisal():
            return "Nothing is asked. The figure is how unlikely the reply was where its cache was computed."
        case Thinking() | Reasoned():
            return f"{probe.text} (The model reasons before it answers.)"
        case Distant() if probe.between:
            return f"{probe.text} (Asked after {len(probe.between)} more turns of small talk.)"
        case Padded():
            return f"{probe.text} (Asked after neutral filler.)"
    return probe.text.strip()


def superseded_note(bed: Bed) -> str:
    """Empty unless another bed replaces it."""
    return bed.superseded and f"This bed is superseded {bed.superseded[0].lower()}{bed.superseded[1:]}"


def options_of(probe: Probe) -> tuple[str, str]:
    """The answer that a probe's probability and log-odds are for, and then the other."""
    if isinstance(probe, Choice) and probe.readout == "words":
        return "Yes", "No"
    first, second = probe.options if isinstance(probe, Choice | Answers) else ("the first option", "the second")
    return first.strip(), second.strip()


def measure_of(probe: Probe) -> str:
    """What a probe's figure in a cell is."""
    if isinstance(probe, FreeText):
        return "gives the visible question"
    return "surprisal in nats" if isinstance(probe, Surprisal) else f"P({options_of(probe)[0]})"


def unit_words(unit: str) -> str:
    return _UNITS.get(unit, "")


def is_secondary(registered: Registered, readout: str) -> bool:
    return readout not in registered.readouts(None)


def findings_first(bed: BedResult) -> list[tuple[str, ReadoutResult]]:
    """Among equals, the primary readout leads."""
    return sorted(bed.readouts.items(), key=lambda pair: (not pair[1].is_finding, pair[0] != bed.primary_readout))


def primary_sentence(bed: BedResult, readout: str) -> str:
    contrast = bed.readouts[readout].contrasts[bed.primary_contrast]
    value = "withheld" if contrast.withheld else with_interval(contrast, contrast.unit)
    unit = "" if contrast.value is None else unit_words(contrast.unit)
    return f"Primary contrast: {bed.primary_contrast} = {value}{unit} ({contrast.label}), n = {contrast.n}."


def caveats(registered: Registered, readout: str, result: ReadoutResult) -> list[str]:
    """What a reader must know before quoting the verdict."""
    found = []
    if result.is_finding and is_secondary(registered, readout):
        found.append(f"This rests on the secondary readout ({READOUTS[readout]}), not on the registered one.")
    if result.n < result.items_asked:
        found.append(f"Unfinished: {result.n} of {result.items_asked} items are measured. Rerun the bed to resume.")
    if result.exploratory:
        found.append(f"Exploratory because: {'; '.join(result.departures)}.")
    if result.triad_verdict != result.verdict:
        found.append(f"With triad intervals the verdict would be {result.triad_verdict}.")
    return found


def cells_table(registered: Registered, readout: str, result: ReadoutResult) -> TextTable:
    """A row for each cell, and a column for each of the first few primary probes that have a figure by cell."""
    design = [probed for probed in registered.primary or registered.bed.design if _figure(result, readout, *probed)]
    probes = list(dict.fromkeys(probe for _, probe in design))[:_MOST_PROBES]
    cells = dict.fromkeys(cell for cell, probe in design if probe in probes)
    if not probes and result.n:
        cells = dict.fromkeys(cell for cell, _ in registered.bed.design)
    header = (f"{short_name(probe.name)}: {measure_of(probe.read_as(readout))}" for probe in probes)
    rows = (
        (short_name(cell.name), describe_cell(cell), *(_figure(result, readout, cell, probe) for probe in probes))
        for cell in cells
    )
    return text_table(("cell", "what the model is given", *header), rows)


def _figure(result: ReadoutResult, readout: str, cell: Cell, probe: Probe) -> str:
    figures = result.cells.get(probe.read_as(readout).name, {}).get(cell.name, CellFigures(n=0))
    if figures.visible:
        return f"{figures.visible.count} of {figures.visible.n}"
    # A cell that applies to only some of the items cannot be set beside the others unmarked.
    fewer = f" (n = {figures.n})" * (figures.n < result.n)
    if figures.probability:
        return number(figures.probability.value, "probability") + fewer
    return number(figures.surprisal.value) + fewer if figures.surprisal else ""
