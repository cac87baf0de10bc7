"""A conversation with its cache, and each way of making another from it. Nothing here computes.

Beds, audits and the Python API are all written on this. Which tokens are stale is derived from its `State`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from rapidfuzz.distance import Prefix

from kvsplice.conversation.alignment import TokenBlock, match_tokens
from kvsplice.conversation.layout import Layout
from kvsplice.conversation.messages import Json, with_text_replaced
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.staleness import fresh_length
from kvsplice.interventions.states import Carry, Ids, Part, Span, State, Steering, Vector


@dataclass(frozen=True)
class Conversation:
    """Some turns, and the K/V that are held for their tokens."""

    layout: Layout
    state: State
    stale_end: State
    """Where `mixed` ends: the state as it was last edited, patched, refreshed or served."""
    cut_turn: int | None = None
    """The turn that the model was still writing when it reached its limit of tokens."""

    @classmethod
    def of(cls, layout: Layout, state: State | None = None) -> Conversation:
        """By default, with a cache that agrees with it."""
        state = state or State(layout.ids)
        return cls(layout, state, state)

    def then(self, messages: Sequence[Json], written: Ids | None = None, *, cut: bool = False) -> Conversation:
        """With more turns. The last may be given as the tokens that the model has `written`, which may be `cut`."""
        layout = self.layout.then(messages, written)
        cut_turn = len(layout.messages) - 1 if cut else self.cut_turn
        return replace(self.continued_as(layout), cut_turn=cut_turn)

    def continued_as(self, layout: Layout) -> Conversation:
        """With the tokens of `layout`. Those that it starts with keep their K/V, and the rest are computed on top."""
        state = _continued(self.state, layout.ids)
        stale_end = state if self.stale_end is self.state else _continued(self.stale_end, layout.ids)
        return Conversation(layout, state, stale_end, self.cut_turn)

    def before(self, pending: Sequence[Json]) -> Conversation:
        """With turns that will stand between it and any probe."""
        return replace(self, layout=replace(self.layout, pending=tuple(pending)))

    def keeping(self, layout: Layout, prefix: int, blocks: Iterable[TokenBlock]) -> Conversation:
        """Shows `layout`. Its first `prefix` tokens and those of `blocks` keep their K/V, and the rest are computed."""
        state = self.state
        spans = [Span(block.visible, block.length, state, block.cached) for block in blocks]
        # A prefix that was simply prefilled is left so, and is then shared with every state that starts alike.
        if any(span.start < prefix for span in state.spans):
            spans.insert(0, Span(0, prefix, state, 0))
        if any(carry.index > prefix for carry in state.carries):
            raise KvspliceError("This state goes on from a recurrent state that cannot be rewound to that turn.")
        return self._as_stale_end(layout, State(layout.ids, tuple(spans), carries=state.carries))

    def edited(self, turn: int, text: str) -> Conversation:
        """That turn shows `text`, and is computed again up to the next turn's text."""
        old, new = self.layout, self.layout.with_message(turn, {**self.layout.messages[turn], "content": text})
        prefix = min(old.text_of(turn).start, Prefix.similarity(old.ids, new.ids))
        kept = len(old.ids) - old.next_text(turn)
        edited = self.keeping(new, prefix, [TokenBlock(len(old.ids) - kept, len(new.ids) - kept, kept)])
        return replace(edited, cut_turn=None) if turn == self.cut_turn else edited

    def replaced(self, turn: int, old: str, new: str) -> Conversation:
        """With `new` for each `old` in that turn. Only the tokens that change are computed."""
        message = with_text_replaced(self.layout.messages[turn], old, new)
        if message is None:
            raise KvspliceError(f"Turn {turn} does not hold the text {old!r}, in its content or in a call's values.")
        layout = self.layout.with_message(turn, message)
        if layout.ids == self.layout.ids and old != new:
            raise KvspliceError(f"This model's chat template does not show the text {old!r} of turn {turn}.")
        prefix = Prefix.similarity(self.layout.ids, layout.ids)
        blocks = [block.from_position(prefix) for block in match_tokens(self.layout.ids, layout.ids)]
        return self.keeping(layout, prefix, [block for block in blocks if block.length])

    def patched(self, turn: int, source: Conversation, part: Part) -> Conversation:
        """That turn's text takes a `part` of the K/V that `source` holds for its own turn of that number."""
        ours, theirs = self.layout.text_of(turn), source.layout.text_of(source.layout.turn_index(turn, "the source"))
        if len(ours) != len(theirs):
            raise KvspliceError(
                f"Turn {turn} has {len(ours)} tokens here and {len(theirs)} in the source. A patch takes one for each."
            )
        patch = Span(ours.start, len(ours), source.state, theirs.start, part, is_patch=True)
        return self._as_stale_end(self.layout, self.state.frozen().overlaid(patch))

    def refreshed(self, positions: Collection[int]) -> Conversation:
        """Those tokens are computed again, on top of what precedes them. All others keep their K/V."""
        return self._as_stale_end(self.layout, self.state.refreshed(positions))

    def recomputed(self) -> Conversation:
        return replace(self, state=State(self.layout.ids))

    def mixed(self, part: Part, positions: Sequence[int] | None) -> Conversation:
        """With `part` of those tokens at its share of the way from fresh to `stale_end`, and all else as it is.

        By default they are all from the first that is not fresh, or if none is, the reply.
        """
        ids = self.layout.ids
        if positions is None:
            first = min(fresh_length(self.state.holders), fresh_length(self.stale_end.holders))
            positions = range(first, len(ids)) or self.layout.text_of(self.layout.reply)
            carries = self._mixed_carries(part)
        else:
            carries = self.state.carries
        state = replace(self.state.frozen(), carries=carries)
        for run in runs_of(positions):
            state = state.overlaid(Span(run.start, len(run), State(ids), run.start, replace(part, share=1.0)))
            state = state.overlaid(Span(run.start, len(run), self.stale_end, run.start, part))
        return replace(self, state=state)

    def steered(self, vectors: Sequence[Vector], positions: Sequence[int]) -> Conversation:
        """With `vectors` added to those tokens' K/V. One that differs by token follows the order of `positions`."""
        if any(vector.shape[1] not in (1, len(positions)) for vector in vectors):
            raise KvspliceError(
                f"A vector must have the shape [heads, width], or [heads, {len(positions)}, width] for these tokens."
            )
        offsets = {position: offset for offset, position in enumerate(positions)}
        state = self.state.frozen()
        for run in runs_of(positions):
            of_run = [offsets[position] for position in run]
            added = tuple(Vector.of(vector.layer, vector.tensor, vector.at(of_run)) for vector in vectors)
            state = state.steered(Steering(run.start, len(run), added))
        # With nothing else stale, mixing gives doses of the steering.
        return replace(self, state=state, stale_end=self.stale_end if self.stale_end.holders.any() else state)

    def probed(self, text: str | None, *, think: bool = False) -> State:
        """The state from which the model answers the user's turn `text`, or without one its own last turn."""
        if text is not None and not isinstance(text, str):
            raise KvspliceError(f"A probe is a text, and this is a {type(text).__name__}.")
        layout = self.layout
        return _continued(self.state, layout.ids[: layout.end] + layout.probe(text, think=think).ids)

    def with_state(self, state: State) -> Conversation:
        """With the same K/V given in another way."""
        return replace(self, state=state, stale_end=state if self.stale_end is self.state else self.stale_end)

    def _as_stale_end(self, layout: Layout, state: State) -> Conversation:
        return Conversation(layout, state, state, self.cut_turn)

    def _mixed_carries(self, part: Part) -> tuple[Carry, ...]:
        """A recurrent state that was not rewound belongs to no token or layer, so it is there or not."""
        if not (self.state.carries or self.stale_end.carries) or "inputs" not in part.tensors:
            return self.state.carries
        if part.layers is not None or 0 < part.share < 1:
            raise KvspliceError("A recurrent state that was kept cannot be mixed in part. Add recurrent=False.")
        return self.stale_end.carries if part.share else ()


def runs_of(positions: Iterable[int]) -> list[range]:
    """The stretches of consecutive positions, in order."""
    runs = []
    for _, pairs in groupby(enumerate(sorted(positions)), lambda pair: pair[1] - pair[0]):
        run = [position for _, position in pairs]
        runs.append(range(run[0], run[-1] + 1))
    return runs


def _continued(state: State, ids: Ids) -> State:
    kept = len(state.ids)
    if ids[:kept] != state.ids:
        kept = Prefix.similarity(state.ids, ids)
        state = state.prefix(kept)
    return state.then(ids[kept:])
