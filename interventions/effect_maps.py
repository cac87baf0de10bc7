"""How far each part of a stale cache moves an answer by itself: by exact splices, or estimated from a gradient."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from kvsplice.interventions.engine import SILENT, Engine, Listener
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.queries import CacheRead, Score
from kvsplice.interventions.states import Ids, Part, Span, State

if TYPE_CHECKING:
    from torch import Tensor

AXES = ("layer", "head", "position", "kv")
METHODS = EXACT, GRADIENT = ("exact", "gradient")
KV = ("keys", "values")
MAX_PARTS = {EXACT: 100_000, GRADIENT: 2_000_000}

Axes = dict[str, list[Any]]
"""The values along each axis of a map. Its parts are their combinations, and the last axis changes fastest."""


class MapPart(NamedTuple):
    """Some of the stale K/V. An axis that is None is taken whole."""

    layer: int | None = None
    head: int | None = None
    position: int | None = None
    kv: str | None = None


class Question(NamedTuple):
    """The tokens that follow the cache, and the two answers whose log-odds are read after them."""

    probe: Ids
    answers: tuple[Ids, ...]


@runtime_checkable
class Differentiable(Protocol):
    """A backend that has the weights at hand."""

    def gradients(self, cache: list[list[Tensor]], question: Question, cache_name: str) -> list[list[Tensor]]:
        """Of the log-odds, for each layer's keys and values. Those are [kv_heads, tokens, width], as is each result."""


@dataclass(frozen=True)
class EffectMap:
    """A request for a map. The two states have the same tokens, and differ in the K/V at `positions`.

    Its log-odds are the mean over `questions`, such as a choice's two orders. Only `layers` are ever made stale.
    """

    fresh: State
    stale: State
    positions: Sequence[int]
    questions: Sequence[Question]
    by: Sequence[str]
    layers: tuple[int, ...] | None = None

    def axes(self, model: Architecture) -> Axes:
        layers = self.stale_layers(model)
        counts = {model.cache[layer].heads for layer in layers}
        if "head" in self.by and len(counts) > 1:
            raise KvspliceError("These layers differ in their number of K/V heads. Name layers that do not.")
        values: Axes = {"layer": layers, "head": [*range(max(counts))], "position": [*self.positions], "kv": [*KV]}
        return {name: values[name] for name in self.by}

    def parts(self, model: Architecture) -> list[MapPart]:
        axes = self.axes(model)
        return [MapPart(**dict(zip(axes, values, strict=True))) for values in product(*axes.values())]

    def vet(self, model: Architecture, method: str, *, is_remote: bool) -> None:
        """Refuse at once what cannot be mapped."""
        require_known(self.by, method)
        if self.stale.carries:
            raise KvspliceError(
                "A recurrent state that was not rewound belongs to no token or layer, so it has no map."
            )
        if method == GRADIENT and (is_remote or model.mixers):
            cause = "the weights on this machine" if is_remote else "a model without recurrent layers"
            raise KvspliceError(f"The gradient method needs {cause}. Use the exact one.")
        axes = self.axes(model)
        if (count := math.prod(map(len, axes.values()))) > MAX_PARTS[method]:
            raise KvspliceError(
                f"That map has {count:,} parts, and the {method} method's limit is {MAX_PARTS[method]:,}. Name fewer "
                "axes, layers or positions."
            )
        if count:
            model.admit(self.with_only(MapPart(**{name: values[0] for name, values in axes.items()})))

    def with_only(self, part: MapPart) -> State:
        """The fresh state with that part stale. No other K/V responds to it."""
        chosen = Part(
            layers=self.layers if part.layer is None else (part.layer,),
            heads=None if part.head is None else (part.head,),
            keys=part.kv != "values",
            values=part.kv != "keys",
        )
        positions = self.positions if part.position is None else [part.position]
        spans = [Span(position, 1, self.stale, position, chosen) for position in positions]
        return State(self.fresh.ids, (*self.fresh.frozen().spans, *spans))

    def scores(self, part: MapPart | None) -> list[Score]:
        """With that part stale, or else with none."""
        state = self.fresh.frozen() if part is None else self.with_only(part)
        return [Score(state.then(question.probe), question.answers) for question in self.questions]

    def stale_layers(self, model: Architecture) -> list[int]:
        """Those that keep what a part is made of."""
        model.admit_layers(self.layers or ())
        keeping = model.kv_layers if {"head", "kv"} & {*self.by} else model.keeping_layers
        layers = [layer for layer in keeping if self.layers is None or layer in self.layers]
        if not layers:
            raise KvspliceError("None of these layers keeps keys and values.")
        return layers


class Effects(NamedTuple):
    """Each part's effect in nats, in the order of the map's parts."""

    values: list[float]
    exact: dict[int, float]
    """For an estimate, the exact effects of a sample of the parts, by their index."""


def require_known(by: Sequence[str], method: str) -> None:
    if not {*by} <= {*AXES} or len({*by}) < len(by):
        raise KvspliceError(f"A map is by any of {', '.join(AXES)}, each once, and not by {', '.join(map(str, by))}.")
    if method not in METHODS:
        raise KvspliceError(f"A map's method is {' or '.join(METHODS)}, and not {method!r}.")


def measure_map(engine: Engine, request: EffectMap, method: str, checked: int, listener: Listener = SILENT) -> Effects:
    """An estimate is held against `checked` exact splices: half of its largest parts, and half drawn from the rest.

    Progress is in shares of the map.
    """
    parts = request.parts(engine.architecture)
    if not parts or method == EXACT:
        return Effects(_spliced(engine, request, parts, listener), {})
    estimates = _estimated(engine, request)
    by_size = sorted(range(len(parts)), key=lambda index: -abs(estimates[index]))
    largest, rest = by_size[: checked // 2], by_size[checked // 2 :]
    sample = largest + random.Random(0).sample(rest, min(len(rest), checked - len(largest)))
    exact = _spliced(engine, request, [parts[index] for index in sample], listener)
    return Effects(estimates, dict(zip(sample, exact, strict=True)))


def relative_error(pairs: Sequence[tuple[float, float]]) -> float | None:
    """How far some estimates are from their exact effects, relative to the size of those. Each pair has one of each."""
    size = math.hypot(*(exact for _, exact in pairs))
    return math.hypot(*(estimate - exact for estimate, exact in pairs)) / size if size else None


def _spliced(engine: Engine, request: EffectMap, parts: Sequence[MapPart], listener: Listener) -> list[float]:
    log_odds = []
    listener = listener.counting(1 / (1 + len(parts)))
    for job in engine.stream(((part, request.scores(part)) for part in (None, *parts)), listener):
        log_odds += [fmean(first - second for first, second in answers) for _, answers in job]
        listener.on_done(len(job))
    fresh, *spliced = log_odds
    return [value - fresh for value in spliced]


def _estimated(engine: Engine, request: EffectMap) -> list[float]:
    """To first order, a part's effect is the gradient at the fresh cache times the change in its K/V."""
    import torch

    model, backend, positions = engine.architecture, engine.backend, tuple(request.positions)
    assert isinstance(backend, Differentiable)
    everything = CacheRead(request.fresh, range(len(request.fresh.ids)), model.kv_layers)
    fresh, stale = engine.run([everything, CacheRead(request.stale, positions, model.kv_layers)])
    effects = torch.zeros(model.layers, model.kv_heads, len(positions), len(KV), dtype=torch.float64)
    for question in request.questions:
        gradients = backend.gradients(fresh, question, engine.cache_name)
        for layer, kv in product(request.stale_layers(model), range(len(KV))):
            change = stale[layer][kv].float() - fresh[layer][kv][:, positions].float()  # [heads, positions, width]
            by_head = (gradients[layer][kv][:, positions].float() * change).sum(-1).cpu()
            effects[layer, : len(by_head), :, kv] += by_head / len(request.questions)
    if not effects.isfinite().all():
        raise KvspliceError("The gradient has NaN or infinite values. Use float32, or the exact method.")

    axes = request.axes(model)
    effects = effects[request.stale_layers(model)][:, : len(axes["head"]) if "head" in axes else None]
    letters = dict(zip(AXES, "lhpk", strict=True))
    summed = torch.einsum(f"lhpk->{''.join(letters[name] for name in axes)}", effects)
    return list(summed.flatten().tolist())
