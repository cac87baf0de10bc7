"""The results of beds and sweeps. Their fields are the keys of `--json` and of stored verdict files."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, ConfigDict

from kvsplice.beds.core.base_rates import CellFigures
from kvsplice.beds.core.measurement import Route
from kvsplice.prereg.judge import NOT_FINDINGS, GateOutcome, RuleOutcome
from kvsplice.stats.estimate import Estimate
from kvsplice.stats.fallback import Flips
from kvsplice.store.checks import CheckSummary
from kvsplice.store.manifest import FORMAT_VERSION
from kvsplice.study.registration import AmendmentOutcome


class Result(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


@dataclass(frozen=True)
class TermFigure:
    """One figure that a contrast adds or takes away: a mean over the contrast's own items."""

    sign: int
    value: float
    measure: str
    """log_odds, probability, answers, or what a text gives. Where there is no cell, it is the figure's name."""
    probes: list[str]
    cell: str | None


@dataclass(frozen=True, kw_only=True)
class ContrastResult(Estimate):
    label: str
    unit: str
    """nats, probability, rate, ratio or r."""
    post_hoc: bool
    withheld: bool
    """Whether the figure is hidden as no evidence."""
    needs: str | None = None
    """The pool column whose absence leaves this contrast unmeasured."""
    flips: Flips | None = None
    """For a forced choice between two cells. For a share, they are those of its numerator."""
    terms: list[TermFigure] = field(default_factory=list)
    """The figures whose signed sum it is, divided by that of `over` if it is a share. A plain mean has none."""
    over: list[TermFigure] = field(default_factory=list)


class CutTexts(Result):
    """How many replies or traces were cut at their token cap, and the primary contrast without and within those."""

    what: Literal["replies", "traces"]
    cut: int
    total: int
    items: int
    """How many items have such a cut text."""
    without: Estimate
    """On the items that have no such cut text."""
    within: Estimate
    """On the items that have one."""


class ReadoutResult(Result):
    """A bed's result when its choices are read as letters or as words, or its free text."""

    verdict: str
    meaning: str
    item_verdict: str
    """The verdict that the intervals by item would give alone."""
    triad_verdict: str
    """The verdict that the intervals by cluster would give alone."""
    registered_verdict: str | None
    """The verdict under the plan that the run recorded before it measured. None if that plan is unknown."""
    primary_contrast: str
    by_stated_answers: bool
    """Whether the answers that traces state stand in for those that were scored after them."""
    gates: list[GateOutcome]
    rules: list[RuleOutcome]
    n: int
    items_asked: int
    part: str | None
    """If the folder lacks some of those items: how many it has, and what finishes it."""
    exploratory: bool
    departures: list[str]
    """How the run departs from its registry entry, which makes it exploratory."""
    contrasts: dict[str, ContrastResult]
    cells: dict[str, dict[str, CellFigures]]
    """By probe, then by cell."""
    cut: list[CutTexts]
    moved_items: int
    """How many items have questions of unequal token length, so that the reply's keys are moved."""
    reasoning: Route | None
    """How the model reasoned, if the bed asks it to."""
    notes: list[str]

    @property
    def is_finding(self) -> bool:
        return self.verdict not in NOT_FINDINGS

    def standing(self, contrast: str) -> ContrastResult:
        """The contrast of that name, or the one of stated answers that stands in for it."""
        return self.contrasts[f"{contrast}_stated" if self.by_stated_answers else contrast]


class BedResult(Result):
    """A bed's result in each readout. The fields that a `ReadoutResult` has too repeat the primary readout's."""

    format_version: int = FORMAT_VERSION
    name: str
    """The bed's name, with the kind of replies if they are not natural."""
    bed: str
    summary: str
    custom: bool
    replies: str
    model: str
    dtype: str
    verdict: str
    meaning: str
    registered_verdict: str | None
    n: int
    exploratory: bool
    departures: list[str]
    part: str | None
    primary_readout: str
    primary_contrast: str
    entry_hash: str
    amendments: list[AmendmentOutcome]
    caveat: str
    checks: CheckSummary
    dropped: dict[str, int]
    """How many of the pool's rows could not be used, by reason."""
    readouts: dict[str, ReadoutResult]


class SiteShares(Result):
    """A part of the reply's K/V, with the fields of its `Site`, and its share of the full effect."""

    name: str
    family: str
    layers: tuple[int, ...] | None
    heads: tuple[int, ...] | None
    kv: str
    tokens: str
    dose: float | None = None
    """In a dose sweep, how far the part moves towards the other cell, from 0 to 1."""
    reader: tuple[int, int] | None = None
    """In a sweep of readers, the layer and the query head. It is None for all of them together."""
    stale_into_fresh: Estimate
    """The share that this part carries, when it alone is stale."""
    fresh_into_stale: Estimate
    """The share that is removed, when it alone is fresh."""

    def share(self, direction: str) -> Estimate:
        return {"stale_into_fresh": self.stale_into_fresh, "fresh_into_stale": self.fresh_into_stale}[direction]


class ChosenPart(Result):
    """A part of the cache that a sweep singles out.

    It is chosen on the even triads and tested on the odd ones, so that the choice cannot flatter its test.
    """

    name: str
    chosen_on: Estimate
    """Its figure on the even triads."""
    held_out: Estimate
    """Its figure on the odd triads."""


class Band(ChosenPart):
    confirmed: bool


@dataclass(frozen=True)
class MappedPart:
    place: dict[str, int | str]
    """Its value on each axis of the map. A position counts from the reply's start."""
    effect: Estimate
    """How far it moves the log-odds when it alone is stale, in nats."""


class MapResult(Result):
    """An effect map's mean over items."""

    name: str
    by: list[str]
    method: str
    n: int
    parts: list[MappedPart]
    sum_of_parts: Estimate
    """It differs from the full effect as far as the parts do not act independently."""
    strongest: list[ChosenPart]
    """With their effects in nats."""
    checked_parts: int
    relative_error: float | None
    """For the gradient method, how far those parts' estimates are from their exact effects, relative to their size."""
    warnings: list[str]


class SweepResult(Result):
    format_version: int = FORMAT_VERSION
    name: str
    probe: str
    model: str
    n: int
    part: str | None = None
    """If the folder lacks some of the items that were asked for: how many it has, and what finishes it."""
    exploratory: bool = True
    method: str = "cache surgery: the reply's other layers stay frozen and do not respond"
    checks: CheckSummary
    warnings: list[str]
    full_effect: Estimate
    """off_cached − off_recomputed, in nats."""
    mass: float | None
    sites: list[SiteShares]
    smallest_band: dict[str, Band | None]
    """By direction, the narrowest band of layers with most of the effect."""
    strongest_readers: dict[str, list[ChosenPart]] = {}
    """By direction, the three query heads with the largest shares, in a sweep of readers."""
    maps: list[MapResult] = []
