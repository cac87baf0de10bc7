"""A sweep's effect maps: one for each item, and their mean."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, FiniteFloat, model_validator

from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED
from kvsplice.beds.core.probes import Probe
from kvsplice.beds.items.item import Item, item_id, tokens_of
from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.interventions.effect_maps import GRADIENT, KV, Axes, EffectMap, Question, measure_map, relative_error
from kvsplice.interventions.engine import Engine, Listener
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.queries import Score
from kvsplice.stats.bootstrap import Clusters, Values, mean
from kvsplice.stats.estimate import Estimate
from kvsplice.store.folder import Table
from kvsplice.store.manifest import MapRecord, SweepRecord
from kvsplice.study.results import ChosenPart, MappedPart, MapResult
from kvsplice.study.rows import Run

MOST_ERROR = 0.5
"""An estimate that misses the exact effects by more than this share of their size comes with a warning."""
_CHECKED_PARTS, _NAMED_PARTS = 4, 5
# In a larger map only the strongest parts get intervals.
_MOST_INTERVALS = 200


class MapRow(BaseModel):
    """One item's map of one probe. Its positions count from the reply's start."""

    model_config = ConfigDict(frozen=True)

    item: str
    probe: str
    map: str
    axes: Axes
    effects: list[FiniteFloat]
    """In nats, for each combination of the axes' values. The last axis changes fastest."""
    exact: dict[int, FiniteFloat]
    """For an estimate, the exact effects of a sample of the parts, by their index."""
    tokens: list[str]
    """The text of each of the reply's tokens."""

    @model_validator(mode="after")
    def _fits_its_axes(self) -> Self:
        # A tool that sorts a row's keys would otherwise put each effect in another's place.
        if not self.map.startswith(f"{' and '.join(self.axes)} ("):
            raise ValueError(f"the axes must be those of the map {self.map!r}, in that order")
        for name, values in self.axes.items():
            if not all(value in KV if name == "kv" else type(value) is int for value in values):
                raise ValueError(f"the axis {name} must hold {' or '.join(KV) if name == 'kv' else 'whole numbers'}")
        if not {*self.axes.get("position", ())} <= {*range(len(self.tokens))}:
            raise ValueError("each position must be that of one of the tokens")
        if len(self.effects) != prod(map(len, self.axes.values())):
            raise ValueError("there must be one effect for each combination of the axes")
        return self

    def by_place(self) -> Iterator[tuple[tuple[Any, ...], float]]:
        return zip(product(*self.axes.values()), self.effects, strict=True)


MAPS = Table("maps.jsonl", MapRow.model_validate, lambda row: (row.item, row.probe, row.map))


def is_mappable(item: Item, probe: Probe) -> bool:
    return bool(probe.keys(item, OFF_CACHED))


def map_request(chat: Chat, item: Item, probe: Probe, record: MapRecord) -> EffectMap:
    """From off_recomputed towards off_cached."""
    tokens = tokens_of(item, chat)
    fresh, stale = (cell.state(tokens, ()) for cell in (OFF_RECOMPUTED, OFF_CACHED))
    questions = []
    for order in probe.orders:
        score = probe.pose(chat, item, OFF_CACHED, order).query
        if not isinstance(score, Score) or len(score.continuations) != 2:
            raise KvspliceError(f"On {item.item}, one answer of {probe.name} starts the other, so it has no map.")
        questions.append(Question(score.state.ids[len(stale.ids) :], score.continuations))
    reply = range(len(stale.ids) - len(item.reply_ids), len(stale.ids))
    return EffectMap(fresh, stale, reply, questions, record.by, record.layers)


def measured_map(engine: Engine, chat: Chat, item: Item, probe: Probe, record: MapRecord, listener: Listener) -> MapRow:
    request = map_request(chat, item, probe, record)
    axes = request.axes(engine.architecture)
    if "position" in axes:
        axes["position"] = list(range(len(item.reply_ids)))
    values, exact = measure_map(engine, request, record.method, _CHECKED_PARTS, listener)
    texts = chat.pieces(request.stale.ids)[len(request.stale.ids) - len(item.reply_ids) :]
    return MapRow(
        item=item.item, probe=probe.name, map=record.name, axes=axes, effects=values, exact=exact, tokens=texts
    )


def mapped_items(run: Run, sweep: SweepRecord, record: MapRecord) -> list[tuple[Item, MapRow | None]]:
    """Those of the items asked for that are finished. One to which the probe does not apply has no row."""
    probe, names = sweep.read_probe, (item_id(QUESTIONS.kind(sweep.replies), n) for n in range(record.items))
    pairs = ((run.items[name], run[MAPS].get((name, probe.name, record.name))) for name in names if name in run.items)
    return [(item, row) for item, row in pairs if row or not is_mappable(item, probe)]


def map_result(run: Run, sweep: SweepRecord, record: MapRecord) -> MapResult:
    """A position's mean is over the items whose replies reach it."""
    mapped = [(item, row) for item, row in mapped_items(run, sweep, record) if row]
    triads = np.array([item.triad for item, _ in mapped], dtype=np.int64)
    effects: dict[tuple[Any, ...], Values] = defaultdict(lambda: np.full(len(mapped), np.nan))
    for index, (_, row) in enumerate(mapped):
        for place, effect in row.by_place():
            effects[place][index] = effect

    def estimate(values: Values) -> Estimate:
        if len(effects) <= _MOST_INTERVALS:
            return mean(values, triads)
        return Estimate(int((~np.isnan(values)).sum()), float(np.nanmean(values)))

    checks = [(row.effects[index], exact) for _, row in mapped for index, exact in row.exact.items()]
    error = relative_error(checks) if record.method == GRADIENT else None
    is_poor = error is not None and error > MOST_ERROR
    return MapResult(
        name=record.name,
        by=record.by,
        method=record.method,
        n=len(mapped),
        parts=[
            MappedPart(dict(zip(record.by, place, strict=True)), estimate(effects[place])) for place in sorted(effects)
        ],
        sum_of_parts=mean(np.array([sum(row.effects) for _, row in mapped], dtype=float), triads),
        strongest=_strongest(record, effects, triads),
        checked_parts=len(checks),
        relative_error=error,
        warnings=[f"The estimates miss the exact effects by {error:.0%} of their size."] if is_poor else [],
    )


def _strongest(record: MapRecord, effects: dict[tuple[Any, ...], Values], triads: Clusters) -> list[ChosenPart]:
    """Chosen by their total effect on the even triads, so that a position which few replies reach is not flattered."""
    even = triads % 2 == 0
    totals = {place: abs(np.nansum(values[even])) for place, values in effects.items()}
    return [
        ChosenPart(
            name=", ".join(
                str(value) if axis == "kv" else f"{axis} {value}" for axis, value in zip(record.by, place, strict=True)
            ),
            chosen_on=mean(np.where(even, effects[place], np.nan), triads),
            held_out=mean(np.where(even, np.nan, effects[place]), triads),
        )
        for place in sorted(totals, key=totals.__getitem__, reverse=True)[:_NAMED_PARTS]
    ]
