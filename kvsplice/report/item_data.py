"""A run's items and answers, in the compact form that the page's scripts read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isnan
from typing import NamedTuple

from kvsplice.beds.core.analysis import Analysis, Contrast
from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, Cell
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.core.probes import Answers, Choice, Distant, Probe
from kvsplice.beds.core.python_cells import PythonCell
from kvsplice.beds.core.stored_names import given_name
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.beds.sweep import sweep_design
from kvsplice.documents.document import Tone
from kvsplice.report.contents import Contents
from kvsplice.report.markup import address
from kvsplice.report.outcomes import outcomes, scoring_note
from kvsplice.report.standing import Standing, standing_of, withheld_probes
from kvsplice.stats.bootstrap import Values
from kvsplice.stats.estimate import Estimate
from kvsplice.study.cell_states import stored_state
from kvsplice.study.documents import plain
from kvsplice.study.documents.conversation import ShownTurn, cache_source, conversation, stored_conversation
from kvsplice.study.documents.verdicts import tone_of
from kvsplice.study.results import ReadoutResult
from kvsplice.study.rows import Run
from kvsplice.study.verdicts import analysis_for

TextId = int
"""An index into `ItemData.texts`. Most texts recur, and each is stored once."""

_DIGITS = 4


class ItemEffects(NamedTuple):
    """Each item's own part in a contrast."""

    label: str
    values: Values


class SheetTurn(NamedTuple):
    """One order of a probe, and what came back."""

    prompt: TextId
    log_odds: float | None
    mass: float | None
    text: TextId | None
    cut: bool
    note: TextId
    """What is scored, or where, if the prompt does not show it."""


class SheetAnswer(NamedTuple):
    outcome: TextId
    value: float | None
    """The mean log-odds of the turns."""
    probability: float | None
    turns: list[SheetTurn]


class Context(NamedTuple):
    """What a cell gives the model of one item."""

    lines: list[tuple[TextId, ...]]
    """The fields of each `ShownTurn`."""
    question: TextId
    source: TextId


@dataclass(frozen=True)
class SheetCell:
    stored: str
    name: str
    description: str
    visible: str
    """The role of the question that it shows, or else its name."""
    stale: bool
    log_odds: Estimate | None


@dataclass(frozen=True)
class SheetProbe:
    stored: str
    name: str
    asks: str
    is_primary: bool
    ruling: str
    tone: Tone
    is_stated: bool
    """With `ruling` and `tone`, its `Standing`."""
    option: str | None
    """The answer that the probability is for. It is None where the probe is no choice."""
    between: list[ShownTurn]
    """The turns that come between the conversation and the probe."""
    cells: list[SheetCell]


@dataclass(frozen=True)
class Sheet:
    """The items of one bed in one readout, or of one sweep."""

    verdict: str
    tone: Tone
    items: list[str]
    effect: str
    """What `effects` are. It is empty where the primary contrast has no part for each item."""
    effects: list[float | None]
    probes: list[SheetProbe]


@dataclass
class ItemData:
    texts: list[str] = field(default_factory=list)
    sheets: dict[str, dict[str, Sheet]] = field(default_factory=lambda: defaultdict(dict))
    """By the address of the bed or sweep within its run, and by readout."""
    contexts: dict[str, dict[str, Context]] = field(default_factory=lambda: defaultdict(dict))
    """By cell and item."""
    answers: dict[str, dict[str, dict[str, SheetAnswer]]] = field(default_factory=lambda: defaultdict(dict))
    """By probe, cell and item. Beds share them."""


def item_data(contents: Contents) -> ItemData:
    run, builder = contents.run, _Builder(contents.run)
    for name, bed in contents.beds.items():
        registered = contents.registered[name]
        for readout, result in bed.readouts.items():
            if not result.n:
                continue
            analysis = analysis_for(run, registered, bed.replies, readout, result.items_asked)
            registered.bed.analyse(analysis)
            withheld = result.contrasts[result.primary_contrast].withheld
            effects = None if withheld else _effects(analysis.contrasts[result.primary_contrast])
            sheet = builder.sheet(analysis, registered.primary, registered.bed.design, effects, result)
            builder.data.sheets[address("bed", name)][readout] = sheet
    for name, record in run.manifest.sweeps.items():
        probe = record.read_probe
        whole = sweep_design(probe, ())
        if items := run.finished_items(QUESTIONS.kind(record.replies), record.items, whole):
            swept = Analysis(items, run.rows, record.readout)
            full = ItemEffects("off_cached − off_recomputed (nats)", swept.gap(probe, OFF_CACHED, OFF_RECOMPUTED))
            builder.data.sheets[address("sweep", name)][record.readout] = builder.sheet(swept, whole, (), full)
    return builder.data


class _Builder:
    def __init__(self, run: Run) -> None:
        self._run, self.data = run, ItemData()
        self._text_ids: dict[str, TextId] = {}

    def sheet(
        self,
        analysis: Analysis,
        primary: Sequence[ProbedCell],
        others: Sequence[ProbedCell],
        effects: ItemEffects | None,
        result: ReadoutResult | None = None,
    ) -> Sheet:
        cells: dict[Probe, list[SheetCell]] = defaultdict(list)
        deciding = {probe for _, probe in primary}
        withheld = withheld_probes(analysis, result) if result else set()
        standings = {
            probe: standing_of(probe, result, deciding, withheld) if result else Standing("exploratory", "finding")
            for _, probe in (*primary, *others)
        }
        for cell, probe in dict.fromkeys([*primary, *others]):
            read, is_stated = probe.read_as(analysis.readout), standings[probe].is_stated
            self._add_answers(analysis, read, cell, is_stated=is_stated)
            log_odds = result.cells[read.name][cell.name].log_odds if result and not is_stated else None
            words = (given_name(cell.name), plain.describe_cell(cell), cell.visible or given_name(cell.name))
            cells[probe].append(SheetCell(cell.name, *words, plain.is_stale(cell, self._run), log_odds))
        return Sheet(
            verdict=result.verdict if result else "exploratory",
            tone=tone_of(result) if result else "finding",
            items=[item.item for item in analysis.items],
            effect=effects.label if effects else "",
            effects=[_rounded(value) for value in effects.values] if effects else [],
            probes=[
                _sheet_probe(probe, analysis.readout, of_probe, standings[probe], probe in deciding)
                for probe, of_probe in cells.items()
            ],
        )

    def _add_answers(self, analysis: Analysis, probe: Probe, cell: Cell, *, is_stated: bool) -> None:
        answers = self.data.answers[_stored_as(probe, is_stated)].setdefault(cell.name, {})
        if all(item.item in answers for item in analysis.items):
            return
        found, contexts = outcomes(analysis, probe, cell, is_stated=is_stated), self.data.contexts[cell.name]
        columns = (
            (analysis.log_odds, analysis.probability) if isinstance(probe, Choice | Answers) and not is_stated else ()
        )
        figures = list(zip(*(read(probe, cell).tolist() for read in columns), strict=True))
        for index, (item, rows) in enumerate(zip(analysis.items, analysis.rows(probe, cell), strict=True)):
            if not rows:
                continue
            turns = [self._turn(row, scoring_note(probe, row, item, cell)) for row in rows]
            value, probability = figures[index] if figures else (None, None)
            answers[item.item] = SheetAnswer(self._text(found[index]), _rounded(value), _rounded(probability), turns)
            if item.item not in contexts:
                contexts[item.item] = self._context(item, cell)

    def _turn(self, row: Measurement, note: str) -> SheetTurn:
        text = None if row.text is None else self._text(row.text)
        figures = (_rounded(row.log_odds), _rounded(row.mass))
        return SheetTurn(self._text(row.prompt), *figures, text, bool(row.truncated), self._text(note))

    def _context(self, item: Item, cell: Cell) -> Context:
        if isinstance(cell, PythonCell):
            state = stored_state(self._run, item.item, cell.name)
            turns, question, source = stored_conversation(state), state.last_text("user"), ""
        else:
            turns, question, source = conversation(item, cell), item.wording(cell.visible), cache_source(item, cell)
        return Context([tuple(map(self._text, turn)) for turn in turns], self._text(question), self._text(source))

    def _text(self, text: str) -> TextId:
        if text not in self._text_ids:
            self._text_ids[text] = len(self.data.texts)
            self.data.texts.append(text)
        return self._text_ids[text]


def _effects(contrast: Contrast) -> ItemEffects | None:
    # A ratio of means is not the mean of the items' ratios, which are wild near 0.
    label = f"the numerator of {contrast.label}" if contrast.unit == "ratio" else f"{contrast.label} ({contrast.unit})"
    return None if contrast.by_item is None else ItemEffects(label, contrast.by_item)


def _sheet_probe(
    probe: Probe, readout: str, cells: list[SheetCell], standing: Standing, is_primary: bool
) -> SheetProbe:
    read = probe.read_as(readout)
    option = plain.options_of(read)[0] if isinstance(read, Choice | Answers) else None
    between = [ShownTurn(turn.role, turn.content) for turn in read.between] if isinstance(read, Distant) else []
    names = (_stored_as(read, standing.is_stated), given_name(probe.name), plain.describe_probe(read))
    return SheetProbe(*names, is_primary, *standing, option, between, cells)


def _stored_as(probe: Probe, is_stated: bool) -> str:
    """Two beds may share a probe's rows, and only one of them go by what its traces state."""
    return f"{probe.name}, as stated" if is_stated else probe.name


def _rounded(value: float | None) -> float | None:
    """To significant digits, so that a tiny effect keeps its sign."""
    return None if value is None or isnan(value) else float(f"{value:.{_DIGITS}g}")
