"""Cells, probes and readouts in plain words, for the terminal and the report alike."""

from __future__ import annotations

from kvsplice.analysis.results import BedResult, ReadoutResult
from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.base_rates import CellFigures
from kvsplice.beds.core.bed import Bed
from kvsplice.beds.core.cells import Cell, StaleQuestionCell
from kvsplice.beds.core.probes import Answers, Choice, Distant, FreeText, Padded, Probe, Thinking
from kvsplice.beds.core.reasoning import Reasoned
from kvsplice.beds.core.stored_names import given_name
from kvsplice.render.formats import interval, number, with_interval
from kvsplice.render.tables import TextTable, text_table
from kvsplice.stats.fallback import Flips

READOUTS = {"letters": "A or B, in both orders", "words": "Yes or No", "text": "free text"}
_UNITS = {"nats": " nats", "probability": " in probability", "rate": " of items"}
FLIP_COLUMNS = ("flipped in every order", "on one letter")
_MOST_PROBES = 3


def describe_cell(cell: Cell) -> str:
    return f"{cell.visible} text shown, {_describe_cache(cell)}"


def is_stale(cell: Cell) -> bool:
    """Whether the cache is other than the visible text alone would give."""
    return cell.visible != cell.source


def _describe_cache(cell: Cell) -> str:
    fresh = cell.visible == cell.source
    cache = "fresh cache" if fresh else f"stale cache from the {cell.source}{' text' * (cell.source == 'edited')}"
    if isinstance(cell, StaleQuestionCell):
        return f"only the question's own cache from the {cell.source}"
    # A subclass's roles do not say all that it does to the cache.
    return cache if type(cell) is Cell else "with a cache of this bed's own design"


def describe_probe(probe: Probe) -> str:
    """What is asked, with any placeholders unfilled."""
    match probe:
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
    return f"P({options_of(probe)[0]})"


def unit_words(unit: str) -> str:
    return _UNITS.get(unit, "")


def is_secondary(registered: Registered, readout: str) -> bool:
    return readout not in registered.readouts(None)


def findings_first(bed: BedResult) -> list[tuple[str, ReadoutResult]]:
    """Among equals, the primary readout leads."""
    return sorted(bed.readouts.items(), key=lambda pair: (not pair[1].is_finding, pair[0] != bed.primary_readout))


def primary_sentence(result: ReadoutResult) -> str:
    contrast = result.contrasts[result.primary_contrast]
    value = "withheld" if contrast.withheld else with_interval(contrast, contrast.unit)
    unit = "" if contrast.value is None else unit_words(contrast.unit)
    by_cluster = interval(contrast, contrast.unit, "triad_")
    sentence = f"Primary contrast: {result.primary_contrast} = {value}{unit} ({contrast.label}), n = {contrast.n}."
    return sentence + f" By cluster it is {by_cluster}." * bool(by_cluster)


def caveats(registered: Registered, bed: BedResult, readout: str) -> list[str]:
    """What a reader must know before quoting the verdict."""
    result, found = bed.readouts[readout], []
    if result.is_finding and is_secondary(registered, readout):
        found.append(f"This rests on the secondary readout ({READOUTS[readout]}), not on the registered one.")
    if result.n < result.items_asked:
        found.append(f"Unfinished: {result.n} of {result.items_asked} items are measured. Rerun the bed to resume.")
    found += _about_traces(result)
    if result.exploratory:
        found.append(f"Exploratory because: {'; '.join(result.departures)}.")
    if result.item_verdict != result.verdict:
        found.append(f"By item alone the verdict would be {result.item_verdict}, which does not hold by cluster.")
    if later := [amendment for amendment in bed.amendments if amendment.after_data]:
        dates = " and ".join(dict.fromkeys(str(amendment.date) for amendment in later))
        registered_verdict = f" As registered, the verdict is {result.registered_verdict}." * bool(
            result.registered_verdict
        )
        found.append(f"The plan was amended after these data, on {dates}.{registered_verdict}")
        found += [amendment.reason for amendment in later if result.registered_verdict != result.verdict]
    return found


def _about_traces(result: ReadoutResult) -> list[str]:
    counts = [figures.traces for cells in result.cells.values() for figures in cells.values() if figures.traces]
    if not counts:
        return []
    total, stating = sum(traces.total for traces in counts), sum(traces.stating for traces in counts)
    instead = " So the scored figures are no evidence, and the stated answers stand." * result.by_stated_answers
    return [
        f"Of {total} traces, {stating} end by stating an answer, and the scored answer agrees with "
        f"{sum(traces.agreeing for traces in counts)} of those.{instead}",
        *(
            f"The token cap cut {cut.cut} of {cut.total} traces, in {cut.items} of {result.n} items."
            for cut in result.cut
            if cut.what == "traces"
        ),
    ]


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
