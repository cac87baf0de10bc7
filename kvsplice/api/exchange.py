"""A spliced exchange in tokens: where its parts stand, and the states that can be made of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from rapidfuzz.distance import Postfix, Prefix

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat, Surroundings
from kvsplice.interventions.states import Held, Ids, Part, Span, State, Steering, Vector, with_stale_reply


@dataclass(frozen=True)
class Exchange:
    """A conversation up to the end of its reply, as `state`. `stale` is the span that gives the reply its stale K/V."""

    chat: Chat
    around: Surroundings
    opening: Ids
    stale: Span
    reply: Ids
    state: State
    holder: str
    """Whose keys and values the reply holds: stale, fresh, mixed or steered."""

    @classmethod
    def spliced(cls, chat: Chat, around: Surroundings, question: str, visible: str, reply: Ids) -> Exchange:
        opening, source = (chat.opening(text, False, around) for text in (visible, question))
        holder = "fresh" if opening == source else "stale"
        state = with_stale_reply(opening, source, reply)
        return cls(chat, around, opening, state.spans[0], reply, state, holder)

    @property
    def span(self) -> range:
        return range(len(self.opening), len(self.state.ids))

    @property
    def question(self) -> range:
        """The visible question's own text, without the template round it."""
        return _text_within(self.opening, self._opening_for)

    def probed(self, text: str) -> State:
        return self.state.then(self._turn_for(text))

    def probe(self, text: str) -> range:
        """From where the probe's text starts to the end of the generation prompt."""
        turn, start = self._turn_for(text), len(self.state.ids)
        return range(start + _text_within(turn, self._turn_for).start, start + len(turn))

    def recomputed(self) -> Exchange:
        return replace(self, state=with_stale_reply(self.opening, self.opening, self.reply), holder="fresh")

    def mixed(self, part: Part) -> Exchange:
        """With `part` set at its share of the way from fresh to stale, and all else as it is."""
        (fresh,) = self.recomputed().state.spans
        state = self.state.overlaid(replace(fresh, part=replace(part, share=1.0)))
        return replace(self, state=state.overlaid(replace(self.stale, part=part)), holder="mixed")

    def holding(self, held: Held) -> Exchange:
        """With `held` as the K/V of all its tokens."""
        source = State(self.state.ids, held=held)
        reply = Span(self.span.start, len(self.reply), source, self.span.start)
        state = State(source.ids, (Span(0, self.span.start, source, 0), reply))
        # The first to be held is the exchange as it was spliced, whose reply is the stale one.
        return replace(self, state=state, stale=self.stale if self.stale.source.held else reply)

    def steered(self, vectors: tuple[Vector, ...]) -> Exchange:
        steering = Steering(self.span.start, len(self.reply), vectors)
        return replace(self, state=self.state.steered(steering), holder="steered")

    def _opening_for(self, text: str) -> Ids:
        return self.chat.opening(text, False, self.around)

    def _turn_for(self, text: str) -> Ids:
        if not isinstance(text, str):
            raise KvspliceError(f"A probe is a text, and this is a {type(text).__name__}.")
        return self.chat.probe_turn(text, False, self.around)


def _text_within(ids: Ids, rendered: Callable[[str], Ids]) -> range:
    """The part of `ids` that differs when the template is given two other texts."""
    others = (rendered("A"), rendered("B"))
    start = min(Prefix.similarity(ids, other) for other in others)
    return range(start, len(ids) - min(Postfix.similarity(ids[start:], other[start:]) for other in others))
