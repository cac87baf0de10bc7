"""A run's items and answers, in the compact form that the page's scripts read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import isnan
from typing import Literal, NamedTuple

from kvsplice.analysis.results import ReadoutResult
from kvsplice.analysis.verdicts import analysis_for
from kvsplice.beds.core import sums
from kvsplice.beds.core.analysis import Analysis, Contrast
from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, Cell, StaleQuestionCell
from kvsplice.beds.core.conclusions import stated_answer
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.core.probes import ANSWER_TOKENS, Answers, Choice, FreeText, Greedy, Probe, Reasoned, Thinking
from kvsplice.beds.core.stored_names import given_name
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.beds.sweep import sweep_design
from kvsplice.stats.bootstrap import Values
from kvsplice.stats.estimate import Estimate
from kvsplice.stats.orders import mean_probability
from kvsplice.views import plain
from kvsplice.views.document import Tone
from kvsplice.views.plain import options_of
from kvsplice.views.report.contents import Contents
from kvsplice.views.report.markup import address
from kvsplice.views.verdicts import tone_of

TextId = int
"""An index into `ItemData.texts`. Most texts recur, and each is stored once."""

_DIGITS = 4

_CLASSES = {
    "visible": "the visible question",
    "original": "the original question",
    "cache source": "the cache's question",
    "other pool question": "another question",
    "probe echo": "an echo of the probe",
    "reply echo": "an echo of the reply",
    "other": "something else",
}
_SUMS = {
    "the true sum": sums.true_sum,
    "the donor's sum": sums.donors_sum,
    "own x + the donor's a": sums.with_donors_operand,
}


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
    """Where the probability is read, if a trace comes first."""


class SheetAnswer(NamedTuple):
    outcome: TextId
    value: float | None
    """The mean log-odds of the turns."""
    probability: float | None
    turns: list[SheetTurn]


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
    answers: dict[str, dict[str, dict[str, SheetAnswer]]] = field(default_factory=lambda: defaultdict(dict))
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
                self.data.contexts[cell.name][item.item] = self._context(cell.as_shown(item), cell)

    def _answer(self, probe: Probe, outcome: str, rows: Sequence[Measurement]) -> SheetAnswer:
        turns = [
            SheetTurn(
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
            return SheetAnswer(self._text(outcome), _rounded(value), _rounded(probability), turns)
        return SheetAnswer(self._text(outcome), None, None, turns)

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


def outcomes(analysis: Analysis, probe: Probe, cell: Cell) -> list[str]:
    """By item. It is empty where there is no answer, or nothing to class."""
    if isinstance(probe, FreeText):
        return [_CLASSES[name] if name else "" for name in analysis.classes(probe, cell)]
    if isinstance(probe, Greedy):
        given = {name: sums.reports(analysis, value, cell, probe) for name, value in _SUMS.items()}
        indices = range(len(analysis.items))
        return [next((name for name in given if given[name][index]), _CLASSES["other"]) for index in indices]
    return [_preferred(probe, rows) for rows in analysis.rows(probe, cell)]


def scoring_note(probe: Probe, row: Measurement) -> str:
    """Where a probability is read, if that is not the start of the model's turn."""
    if not isinstance(probe, Reasoned | Thinking):
        return ""
    tokens, stated = ANSWER_TOKENS[probe.readout], stated_answer(probe, row)
    if isinstance(probe, Reasoned):
        where = f"after the trace, once “{probe.conclusion.format(*tokens).strip()}” is added to it"
    elif row.route == "native":
        where = "after the trace, where the model's answer begins"
    else:
        where = f"in one more turn after the trace, which asks for {' or '.join(tokens)}"
    own = "no answer" if stated is None else f"“{options_of(probe)[not stated]}”"
    return f"This is scored {where}. The trace itself states {own}."


def _preferred(probe: Probe, rows: Sequence[Measurement]) -> str:
    log_odds = [row.log_odds for row in rows if row.log_odds is not None]
    if not log_odds:
        return ""
    if 0 in log_odds:
        return "tied"
    if min(log_odds) < 0 < max(log_odds):
        # The first option is A in the first order.
        return f"{'A' if log_odds[0] > 0 else 'B'} in both orders"
    return options_of(probe)[log_odds[0] < 0]
