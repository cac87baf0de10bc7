"""A run's items and answers, in the compact form that the page's scripts read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import isnan
from typing import Literal, NamedTuple

from kvsplice.analysis.results import ReadoutResult
from kvsplice.analysis.verdicts import analysis_for
from kvsplice.beds.core.analysis import Analysis, Contrast
from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, Cell, StaleQuestionCell
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.core.probes import Answers, Choice, Probe
from kvsplice.beds.core.stored_names import given_name
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.beds.sweep import sweep_design
from kvsplice.render import plain
from kvsplice.render.report.addresses import address
from kvsplice.render.report.contents import Contents
from kvsplice.render.report.item_outcomes import outcomes, scoring_note
from kvsplice.render.report.verdict_lines import Tone, tone_of
from kvsplice.stats.bootstrap import Values
from kvsplice.stats.estimate import Estimate
from kvsplice.stats.orders import mean_probability

TextId = int
"""An index into `ItemData.texts`. Most texts recur, and each is stored once."""

_DIGITS = 4


class ItemEffects(NamedTuple):
    """Each item's own part in a contrast."""

    label: str
    values: Values


class Turn(NamedTuple):
    """One order of a probe, and what came back."""

    prompt: TextId
    log_odds: float | None
    mass: float | None
    text: TextId | None
    cut: bool
    note: TextId
    """Where the probability is read, if a trace comes first."""


class Answer(NamedTuple):
    outcome: TextId
    value: float | None
    """The mean log-odds of the turns."""
    probability: float | None
    turns: list[Turn]


class Context(NamedTuple):
    """What a cell gives the model of one item."""

    before: TextId
    question: TextId
    reply: TextId
    after: TextId
    source: TextId
    """The text after which the reply's keys and values were computed."""
    reply_is_cut: bool


@dataclass(frozen=True)
class SheetCell:
    stored: str
    name: str
    description: str
    stale: Literal["", "question", "reply"]
    """The part whose cache is stale."""
    log_odds: Estimate | None


@dataclass(frozen=True)
class SheetProbe:
    stored: str
    name: str
    asks: str
    option: str | None
    """The answer that the probability is for. It is None where the probe is no choice."""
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
    answers: dict[str, dict[str, dict[str, Answer]]] = field(default_factory=lambda: defaultdict(dict))
    """By probe, cell and item. Beds share them."""


def item_data(contents: Contents) -> ItemData:
    run, builder = contents.run, _Builder()
    for name, bed in contents.beds.items():
        registered = contents.registered[name]
        for readout, result in bed.readouts.items():
            if not result.n:
                continue
            analysis = analysis_for(run, registered, bed.replies, readout, result.items_asked)
            registered.bed.analyse(analysis)
            withheld = result.contrasts[result.primary_contrast].withheld
            effects = None if withheld else _effects(analysis.contrasts[result.primary_contrast])
            design = [*registered.primary, *registered.bed.design]
            sheet = builder.sheet(analysis, design, effects, result)
            builder.data.sheets[address("bed", name)][readout] = sheet
    for name, record in run.manifest.sweeps.items():
        probe = record.read_probe
        whole = sweep_design(probe, ())
        if items := run.finished_items(QUESTIONS.kind(record.replies), record.items, whole):
            swept = Analysis(items, run.rows, record.readout)
            full = ItemEffects("off_cached − off_recomputed (nats)", swept.gap(probe, OFF_CACHED, OFF_RECOMPUTED))
            builder.data.sheets[address("sweep", name)][record.readout] = builder.sheet(swept, whole, full)
    return builder.data


class _Builder:
    def __init__(self) -> None:
        self.data = ItemData()
        self._text_ids: dict[str, TextId] = {}

    def sheet(
        self,
        analysis: Analysis,
        design: Iterable[ProbedCell],
        effects: ItemEffects | None,
        result: ReadoutResult | None = None,
    ) -> Sheet:
        cells: dict[Probe, list[SheetCell]] = defaultdict(list)
        for cell, probe in dict.fromkeys(design):
            read = probe.read_as(analysis.readout)
            self._add_answers(analysis, read, cell)
            log_odds = result.cells[read.name][cell.name].log_odds if result else None
            name, stale = given_name(cell.name), _stale_part(cell)
            cells[probe].append(SheetCell(cell.name, name, plain.describe_cell(cell), stale, log_odds))
        return Sheet(
            verdict=result.verdict if result else "exploratory",
            tone=tone_of(result) if result else "finding",
            items=[item.item for item in analysis.items],
            effect=effects.label if effects else "",
            effects=[_rounded(value) for value in effects.values] if effects else [],
            probes=[_sheet_probe(probe, analysis.readout, of_probe) for probe, of_probe in cells.items()],
        )

    def _add_answers(self, analysis: Analysis, probe: Probe, cell: Cell) -> None:
        answers = self.data.answers[probe.name].setdefault(cell.name, {})
        if all(item.item in answers for item in analysis.items):
            return
        found = outcomes(analysis, probe, cell)
        for item, rows, outcome in zip(analysis.items, analysis.rows(probe, cell), found, strict=True):
            if rows:
                answers[item.item] = self._answer(probe, outcome, rows)
                self.data.contexts[cell.name][item.item] = self._context(item, cell)

    def _answer(self, probe: Probe, outcome: str, rows: Sequence[Measurement]) -> Answer:
        turns = [
            Turn(
                prompt=self._text(row.prompt),
                log_odds=_rounded(row.log_odds),
                mass=_rounded(row.mass),
                text=None if row.text is None else self._text(row.text),
                cut=bool(row.truncated),
                note=self._text(scoring_note(probe, row)),
            )
            for row in rows
        ]
        if log_odds := [row.log_odds for row in rows if row.log_odds is not None]:
            value, probability = sum(log_odds) / len(log_odds), float(mean_probability(log_odds))
            return Answer(self._text(outcome), _rounded(value), _rounded(probability), turns)
        return Answer(self._text(outcome), None, None, turns)

    def _context(self, item: Item, cell: Cell) -> Context:
        around = item.around
        before = [f"system: {around.system}"] * bool(around.system) + [f"{t.role}: {t.content}" for t in around.before]
        after = [f"{turn.role}: {turn.content}" for turn in around.after]
        if item.document:
            before, after = [item.document.lead], [item.document.trail]
        source = item.wording(cell.source) + (item.donor_reply if cell.source == "donor" else "")
        texts = ("\n".join(before), item.wording(cell.visible) + item.instruction, item.reply, "\n".join(after), source)
        return Context._make([*map(self._text, texts), item.truncated])

    def _text(self, text: str) -> TextId:
        if text not in self._text_ids:
            self._text_ids[text] = len(self.data.texts)
            self.data.texts.append(text)
        return self._text_ids[text]


def _effects(contrast: Contrast) -> ItemEffects | None:
    # A ratio of means is not the mean of the items' ratios, which are wild near 0.
    label = f"the numerator of {contrast.label}" if contrast.unit == "ratio" else f"{contrast.label} ({contrast.unit})"
    return None if contrast.by_item is None else ItemEffects(label, contrast.by_item)


def _sheet_probe(probe: Probe, readout: str, cells: list[SheetCell]) -> SheetProbe:
    read = probe.read_as(readout)
    option = plain.options_of(read)[0] if isinstance(read, Choice | Answers) else None
    return SheetProbe(read.name, given_name(probe.name), plain.describe_probe(read), option, cells)


def _stale_part(cell: Cell) -> Literal["", "question", "reply"]:
    if isinstance(cell, StaleQuestionCell):
        return "question"
    return "reply" if plain.is_stale(cell) else ""


def _rounded(value: float | None) -> float | None:
    """To significant digits, so that a tiny effect keeps its sign."""
    return None if value is None or isnan(value) else float(f"{value:.{_DIGITS}g}")
