"""A conversation with its cache, and each way of making another from it. Nothing here computes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from rapidfuzz.distance import Prefix

from kvsplice.api.layout import Layout
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat, Turn
from kvsplice.interventions.states import Held, Ids, Part, Span, State, Steering, Vector

FRESH = "fresh"


@dataclass(frozen=True)
class Conversation:
    """Some turns, and the K/V that are held for their tokens."""

    layout: Layout
    state: State
    stale: State
    """The state as it was last edited, patched or refreshed, which is where `mixed` ends."""
    holders: tuple[str, ...]
    """For each token, whose K/V it holds: fresh, stale, patched, mixed or steered."""
    first_stale: int | None = None
    """Where `stale` starts to differ from a fresh state, if it is known to."""
    cut_turn: int | None = None
    """The turn that the model was still writing when it reached its limit of tokens."""

    @classmethod
    def empty(cls, chat: Chat, *, thinking: bool = False) -> Conversation:
        return cls(Layout(chat, thinking), State(()), State(()), ())

    def then(self, turns: tuple[Turn, ...], written: Ids | None = None, *, cut: bool = False) -> Conversation:
        """With more turns. The last may be given as the tokens that the model has `written`, which may be `cut`."""
        layout = self.layout.then(turns, written)
        new = layout.ids[len(self.layout.ids) :]
        state = self.state.then(new)
        stale = state if self.stale is self.state else self.stale.then(new)
        cut_turn = len(layout.turns) - 1 if cut else self.cut_turn
        return Conversation(layout, state, stale, self.holders + (FRESH,) * len(new), self.first_stale, cut_turn)

    def before(self, pending: tuple[Turn, ...]) -> Conversation:
        """With turns that will stand between it and any probe."""
        return replace(self, layout=replace(self.layout, pending=pending))

    def edited(self, turn: int, text: str) -> Conversation:
        old, layout = self.layout.ids, self.layout.with_text(turn, text)
        start = min(self.layout.text_of(turn).start, Prefix.similarity(old, layout.ids))
        end = self.layout.text_of(turn + 1).start if turn + 1 < len(layout.turns) else len(old)
        kept, new_end = len(old) - end, len(layout.ids) - (len(old) - end)
        if min(end, new_end) < start or layout.ids[new_end:] != old[end:]:
            raise KvspliceError(f"This model's chat template moves turn {turn}, so what follows it cannot be kept.")
        # A start that was simply encoded is left so, and is then shared with every state that starts alike.
        is_plain = all(span.start >= start for span in self.state.spans)
        spans = (*[Span(0, start, self.state, 0)] * (not is_plain), Span(new_end, kept, self.state, end))
        unchanged = layout.ids == old and {*self.holders[start:end]} <= {FRESH}
        after = tuple("stale" if holder == FRESH and not unchanged else holder for holder in self.holders[end:])
        holders = self.holders[:start] + (FRESH,) * (new_end - start) + after
        made = self._made(layout, State(layout.ids, spans), holders)
        return replace(made, cut_turn=None) if turn == self.cut_turn else made

    def patched(self, turn: int, source: Conversation) -> Conversation:
        ours, theirs = self.layout.text_of(turn), source.layout.text_of(source.layout.turn_index(turn))
        if len(ours) != len(theirs):
            raise KvspliceError(
                f"Turn {turn} has {len(ours)} tokens here and {len(theirs)} in the source. A patch takes one for each."
            )
        state = self.state.frozen().overlaid(Span(ours.start, len(ours), source.state, theirs.start))
        return self._made(self.layout, state, self._holding(ours, "patched"))

    def refreshed(self, turn: int, tokens: Sequence[int] | slice | None) -> Conversation:
        text = self.layout.text_of(turn)
        if isinstance(tokens, Sequence) and (wrong := [t for t in tokens if not -len(text) <= t < len(text)]):
            raise KvspliceError(f"Turn {turn} has no token {wrong[0]}: it has {len(text)}.")
        chosen = {text[t] for t in tokens} if isinstance(tokens, Sequence) else {*text[tokens or slice(None)]}
        return self._made(self.layout, self.state.refreshed(chosen), self._holding(chosen, FRESH))

    def recomputed(self) -> Conversation:
        return replace(self, state=State(self.layout.ids), holders=(FRESH,) * len(self.holders))

    def mixed(self, part: Part, turn: int | None) -> Conversation:
        """With `part` set at its share of the way from fresh to stale, and all else as it is."""
        ids = self.layout.ids
        whole = turn is None and self.first_stale is not None
        span = range(self.first_stale or 0, len(ids)) if whole else self.layout.text_of(self.layout.turn_index(turn))
        state = self.state.frozen()
        for source, share in ((State(ids), 1.0), (self.stale, part.share)):
            state = state.overlaid(Span(span.start, len(span), source, span.start, replace(part, share=share)))
        return replace(self, state=state, holders=self._holding(span, "mixed"))

    def steered(self, vectors: tuple[Vector, ...], turn: int) -> Conversation:
        span = self.layout.text_of(turn)
        state = self.state.frozen().steered(Steering(span.start, len(span), vectors))
        return replace(self, state=state, holders=self._holding(span, "steered"))

    def holding(self, held: Held) -> Conversation:
        """With `held` as the K/V of all its tokens."""
        state = State(self.state.ids, held=held).frozen()
        return replace(self, state=state, stale=state if self.stale is self.state else self.stale)

    def probed(self, text: str | None, *, think: bool = False) -> State:
        return self.state.then(self.layout.prompt(text, think=think))

    def _holding(self, positions: Collection[int], holder: str) -> tuple[str, ...]:
        return tuple(holder if index in positions else own for index, own in enumerate(self.holders))

    def _made(self, layout: Layout, state: State, holders: tuple[str, ...]) -> Conversation:
        first_stale = next((index for index, holder in enumerate(holders) if holder != FRESH), None)
        return Conversation(layout, state, state, holders, first_stale, self.cut_turn)
