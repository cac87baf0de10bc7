"""Cells, probes and readouts in plain words."""

from __future__ import annotations

from kvsplice.beds.binding import AfterExchange, Restating
from kvsplice.beds.core.analysis import MENTIONS
from kvsplice.beds.core.bed import Bed
from kvsplice.beds.core.cells import Cell, RefreshedCell, StaleQuestionCell
from kvsplice.beds.core.probes import Answers, Choice, Distant, FreeText, Greedy, Padded, Probe, Reasoned, Thinking
from kvsplice.beds.core.python_cells import PythonCell
from kvsplice.beds.items.text import fill
from kvsplice.documents.formats import UNDEFINED, counted, number
from kvsplice.study.cell_states import CELL_STATES
from kvsplice.study.claims import Bearing
from kvsplice.study.rows import Run

READOUTS = {"letters": "A or B, in both orders", "words": "Yes or No", "text": "free text"}
ANSWER_CLASSES = {
    "visible": "the visible question",
    "original": "the original question",
    "cache source": "the cache's question",
    "other pool question": "another question",
    "probe echo": "an echo of the probe",
    "reply echo": "an echo of the reply",
    "other": "something else",
}
_UNITS = {"nats": " nats", "probability": " in probability", "rate": " of items"}
_PLACEHOLDERS = {
    **{role: f"the {role} question" for role in ("visible", "original", "edited", "donor", "unrelated", "earlier")},
    **{f"{role}_answer": f"the {role} question's answer" for role in ("visible", "original", "edited", "donor")},
    "reply": "the reply",
}


def describe_readout(bed: Bed, readout: str) -> str:
    """A bed without a choice has the one readout `text`, whether the model writes its answers or they are scored."""
    if readout != "text":
        return READOUTS[readout]
    kinds = {"scored answers" if isinstance(probe, Answers) else READOUTS[readout] for _, probe in bed.design}
    return " and ".join(sorted(kinds))


def describe_cell(cell: Cell) -> str:
    if isinstance(cell, PythonCell):
        return f"{cell.visible} text shown, in a state made in Python" if cell.visible else "a state made in Python"
    return f"{cell.visible} text shown, {_describe_cache(cell)}"


def is_stale(cell: Cell, run: Run) -> bool:
    """Whether the cache is other than the visible text alone would give."""
    if isinstance(cell, PythonCell):
        return any(state.is_stale for state in run[CELL_STATES].values() if state.cell == cell.name)
    return cell.visible != cell.source


def _describe_cache(cell: Cell) -> str:
    fresh = cell.visible == cell.source
    cache = (
        "fresh cache" if fresh else f"stale cache from the {cell.source}{(' text' if cell.source == 'edited' else '')}"
    )
    if isinstance(cell, StaleQuestionCell):
        what = "question's own cache" if cell.whole else "cache of the question's changed words"
        return f"only the {what} from the {cell.source}"
    if isinstance(cell, RefreshedCell):
        ends = (f"{end} {count}" for end, count in (("first", cell.first), ("last", cell.last)) if count)
        return f"{cache}, with its {' and '.join(ends)} tokens encoded again"
    if isinstance(cell, Restating):
        return f"{cache}, in a reply that restates its question"
    if isinstance(cell, AfterExchange):
        also_fits = " that the reply would also fit" if cell.answered else ""
        return f"{cache}, after an earlier exchange{also_fits}"
    # A subclass's roles do not say all that it does to the cache.
    return cache if type(cell) is Cell else "with a cache of this bed's own design"


def describe_probe(probe: Probe) -> str:
    """What is asked, with words in angle brackets for what each item fills in."""
    text = fill(probe.text, {name: f"⟨{words}⟩" for name, words in _PLACEHOLDERS.items()}).strip()
    match probe:
        case Thinking() | Reasoned():
            return f"{text} (The model reasons before it answers.)"
        case Distant() if probe.between:
            return f"{text} (Asked after {len(probe.between)} more turns of small talk.)"
        case FreeText() if probe.temperature:
            return (
                f"{text} (Sampled at temperature {probe.temperature:g}, with {counted(probe.seeds, 'seed')} an item.)"
            )
        case Padded():
            return f"{text} (Asked after neutral filler.)"
    return text


def options_of(probe: Probe) -> tuple[str, str]:
    """The answer that a probe's probability and log-odds are for, and then the other."""
    if isinstance(probe, Choice) and probe.readout == "words":
        return "Yes", "No"
    first, second = probe.options if isinstance(probe, Choice | Answers) else ("the first option", "the second")
    # A choice shows its options as they are written.
    words = _PLACEHOLDERS if isinstance(probe, Answers) else {}
    return fill(first, words).strip(), fill(second, words).strip()


def measure_of(probe: Probe, measure: str | None = None) -> str:
    """What a probe's figure in a cell is, under a contrast's `measure` or else by default."""
    if measure and measure.startswith(MENTIONS):
        return fill(measure, _PLACEHOLDERS)
    if isinstance(probe, Greedy):
        return f"gives {ANSWER_CLASSES.get(measure or 'visible', measure)}"
    option = options_of(probe)[0]
    names = {"log_odds": f"log-odds of {option}", "answers": f"share of answers that are {option}"}
    return names.get(measure or "", f"P({option})")


def unit_words(unit: str) -> str:
    return _UNITS.get(unit, "")


def bearing_words(bearing: Bearing) -> str:
    """Such as "120 of 120", "down 2.0 nats" or "from 8.8 to 1.9 nats"."""
    end, start, unit = bearing
    if end.value is None or (start and start.value is None):
        return UNDEFINED
    if end.count is not None:
        origin = f"from {start.count}{(f' of {start.n}' if start.n != end.n else '')} to " if start else ""
        return f"{origin}{end.count} of {end.n}"
    digits = "tenths" if unit == "nats" and abs(end.value) >= 1 else ""
    suffix = {"nats": " nats", "rate": " of answers"}.get(unit, "")
    if start:
        return f"from {number(start.value, digits)} to {number(end.value, digits)}{suffix}"
    return f"{'down' if end.value < 0 else 'up'} {number(abs(end.value), digits)}{suffix}"
