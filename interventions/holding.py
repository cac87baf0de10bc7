"""Reads a state's K/V out of the engine, to make a state that holds them in place of the way to compute them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.queries import CacheRead, Query, SnapshotRead
from kvsplice.interventions.staleness import Holder, relabelled
from kvsplice.interventions.states import Carry, Held, State


def reads_to_hold(state: State, model: Architecture) -> list[Query]:
    """The queries whose answers `holding` takes."""
    carried = [SnapshotRead(carry.source, len(carry.source.ids)) for carry in state.carries]
    return [CacheRead(state, range(len(state.ids)), tuple(range(model.layers))), *carried]


def holding(state: State, answers: Sequence[Any], *, hooked: bool = False) -> State:
    """The same state, from the answers to `reads_to_hold`. With `hooked`, the user's own code ran while it was read."""
    layers = [[tensor.cpu() for tensor in tensors] for tensors in answers[0]]
    origin, holders = state.digest, state.holders
    if hooked:
        # Only the numbers tell apart two states that were made alike, under different hooks.
        origin += repr([float(tensor.double().sum()) for tensors in layers for tensor in tensors])
        holders = relabelled(holders, Holder.HOOKED)
    carries = []
    for carry, states in zip(state.carries, answers[1:], strict=True):
        on_cpu = {layer: {name: tensor.cpu() for name, tensor in named.items()} for layer, named in states.items()}
        carries.append(Carry(carry.index, State(carry.source.ids[-1:], held=Held((), on_cpu))))
    held = State(state.ids, held=Held(layers, origin=origin, holders=holders))
    return replace(held.frozen(), carries=tuple(carries))


def outdated(state: State) -> State:
    """The same state, once the model that computed what it holds has changed. None of that is fresh any longer."""
    if state.held:
        return replace(state, held=replace(state.held, holders=relabelled(state.holders, Holder.STALE)))
    sources = {span.source: outdated(span.source) for span in state.spans}
    return replace(state, spans=tuple(replace(span, source=sources[span.source]) for span in state.spans))
