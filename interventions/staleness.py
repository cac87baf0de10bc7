"""Says whose K/V each token of a state holds, from where the state takes them. Nothing else keeps that record."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Prefix

if TYPE_CHECKING:
    from kvsplice.interventions.states import Span, State

Holders = NDArray[np.uint8]
"""A `Holder` for each token."""


class Holder(IntEnum):
    """Whose K/V a token holds. Only a fresh token is sure to hold what recomputing the whole state would give it."""

    FRESH = 0
    INHERITED = 1
    """Computed for the text that now precedes it, but on top of K/V that were not fresh."""
    STALE = 2
    """Computed after other text, at another position, or by the model as it was before a change."""
    PATCHED = 3
    MIXED = 4
    STEERED = 5
    HOOKED = 6
    """Computed while the user's own code ran in the model."""


def derive_holders(state: State) -> Holders:
    if state.held:
        given = state.held.holders
        return np.full(len(state.ids), Holder.STALE, np.uint8) if given is None else given

    holders = np.full(len(state.ids), Holder.FRESH, np.uint8)
    is_prefilled = np.ones(len(state.ids), bool)
    common_prefixes = {source: Prefix.similarity(state.ids, source.ids) for source in state.sources}
    for span in state.spans:
        tokens = slice(span.start, span.start + span.length)
        is_prefilled[tokens] = False
        stays_in_place = span.start == span.source_start and state.first_position == span.source.first_position
        unmoved = common_prefixes[span.source] if stays_in_place else 0
        holders[tokens] = _overwritten(holders[tokens], span, unmoved)
    for steering in state.steering:
        holders[steering.start : steering.start + steering.length] = Holder.STEERED
    if state.readers:
        holders[state.readers.start : state.readers.start + state.readers.length] = Holder.MIXED

    follows_a_change = np.logical_or.accumulate(holders != Holder.FRESH)
    holders[is_prefilled & follows_a_change] = Holder.INHERITED
    for carry in state.carries:
        holders[carry.index :][is_prefilled[carry.index :]] = Holder.STALE
        # The next token will meet that recurrent state, and the last one stands for it.
        if carry.index >= len(holders):
            holders[-1] = Holder.STALE
    return holders


def _overwritten(beneath: Holders, span: Span, unmoved: int) -> Holders:
    """A span's tokens once it is applied. Those before position `unmoved` follow the same text as in its source."""
    taken = span.source.holders[span.source_start : span.source_start + span.length].copy()
    first_moved = max(0, unmoved - span.start)
    taken[first_moved:] = relabelled(taken[first_moved:], Holder.STALE)
    if span.is_patch:
        return np.full_like(taken, Holder.PATCHED)
    if span.part.is_whole:
        return taken
    if span.part.share == 0:
        return beneath
    return np.where((beneath == Holder.FRESH) & (taken == Holder.FRESH), Holder.FRESH, Holder.MIXED).astype(np.uint8)


def relabelled(holders: Holders, holder: Holder) -> Holders:
    """With `holder` for each token that was simply computed in its place. The others keep what was done to them."""
    return np.where(holders <= Holder.INHERITED, holder, holders).astype(np.uint8)


def fresh_length(holders: Holders) -> int:
    """How many tokens precede the first that is not fresh."""
    return int(np.argmax(holders != Holder.FRESH)) if holders.any() else len(holders)
