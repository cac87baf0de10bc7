"""A conversation as tokens, in the stretches in which it was added, and where each turn's text lies in them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple

from rapidfuzz.distance import Postfix, Prefix

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat, Surroundings, Turn
from kvsplice.interventions.models.renderer import SLOT, Message, assistant, user
from kvsplice.interventions.states import Ids

ROLES = ("system", "user", "assistant")
MAX_TURNS = 500
Messages = Sequence[str | Mapping[str, str]]


class Segment(NamedTuple):
    """Turns that were added together. `lead` runs from the end of the turn before them to the text of their last."""

    turns: tuple[Turn, ...]
    lead: Ids
    last: Ids


@dataclass(frozen=True)
class Layout:
    """A conversation's tokens, up to the end of its last turn's text.

    Under a template, a last reply stands after the prompt that it would be generated after, and other turns as
    history. Without one, the turns are pieces of one text.
    """

    chat: Chat
    thinking: bool = False
    """Whether it is laid out for a template that switches thinking on in its system prompt."""
    segments: tuple[Segment, ...] = ()
    pending: tuple[Turn, ...] = ()
    """Turns that are encoded with whatever comes next."""

    @cached_property
    def turns(self) -> tuple[Turn, ...]:
        return tuple(turn for segment in self.segments for turn in segment.turns)

    @cached_property
    def ids(self) -> Ids:
        return tuple(token for segment in self.segments for token in segment.lead + segment.last)

    @property
    def reply(self) -> int:
        """The last reply's turn, or else the last turn."""
        replies = (index for index, turn in enumerate(self.turns) if turn.role == "assistant" and self.chat.template)
        return max(replies, default=len(self.turns) - 1)

    def turn_index(self, turn: int | None) -> int:
        """From 0. None stands for `reply`, and a negative number counts from the end."""
        if turn is None:
            return self.reply
        if isinstance(turn, bool) or not isinstance(turn, Integral) or not -len(self.turns) <= turn < len(self.turns):
            raise KvspliceError(f"There is no turn {turn!r}: this conversation has 0 to {len(self.turns) - 1}.")
        return int(turn) % len(self.turns)

    def read(self, messages: Messages) -> tuple[Turn, ...]:
        """A plain text takes the role that is due."""
        if isinstance(messages, str | Mapping) or not 0 < len(messages) <= MAX_TURNS - len(self.turns):
            raise KvspliceError(f"Give a list of texts or messages. A conversation has from 1 to {MAX_TURNS} turns.")
        turns = [*self.turns, *self.pending][-1:]
        for message in messages:
            due = "assistant" if turns and turns[-1].role == "user" else "user"
            given: Any = message if isinstance(message, Mapping) else {"role": due, "content": message}
            if given.get("role") not in ROLES or not isinstance(given.get("content"), str) or len(given) > 2:
                raise KvspliceError(f"A message is a text, or a text `content` and a `role`: {', '.join(ROLES)}.")
            turns.append(Turn(given["role"], given["content"]))
        return tuple(turns[-len(messages) :])

    def then(self, turns: tuple[Turn, ...], written: Ids | None = None) -> Layout:
        """`written` are the last turn's own tokens, if the model generated it."""
        segment = self._segment(self.turns, self.pending + turns)
        segment = segment if written is None else segment._replace(last=written)
        return replace(self, segments=(*self.segments, segment), pending=())

    def with_text(self, turn: int, text: str) -> Layout:
        place, earlier, _ = self._find(turn)
        segments, own = list(self.segments), turn - len(earlier)
        turns = tuple(Turn(old.role, text) if index == own else old for index, old in enumerate(segments[place].turns))
        new = self._segment(earlier, turns)
        segments[place] = new if own == len(turns) - 1 else new._replace(last=segments[place].last)
        return replace(self, segments=tuple(segments))

    def text_of(self, turn: int) -> range:
        """A turn's own tokens, without the template round them."""
        place, earlier, offset = self._find(turn)
        turns, lead, last = self.segments[place]
        if turn == len(earlier) + len(turns) - 1:
            return range(offset + len(lead), offset + len(lead) + len(last))
        if not self.chat.template:
            start, stop = (
                len(self._pieces(earlier, turns[:end])) for end in (turn - len(earlier), turn - len(earlier) + 1)
            )
            return range(offset + start, offset + stop)
        found = _text_within(lead, lambda text: self.with_text(turn, text).segments[place].lead)
        if found is None:
            raise KvspliceError(f"This model's chat template does not show turn {turn}.")
        return range(offset + found.start, offset + found.stop)

    def prompt(self, text: str | None, *, think: bool = False) -> Ids:
        """All that follows the last turn's text before the model answers: the turn `text`, if there is one."""
        chat, is_asked = self.chat, (*self.turns, *self.pending)[-1].role == "user"
        if text is not None and not isinstance(text, str):
            raise KvspliceError(f"A probe is a text, and this is a {type(text).__name__}.")
        if not chat.template:
            if not text:
                raise KvspliceError("A base model needs some text to go on from.")
            return self._pieces(self.turns, (Turn("user", text),))
        if is_asked == (text is not None):
            raise KvspliceError(
                "This conversation ends in a user's turn. Leave out the text to have it answered, or add a reply."
                if is_asked
                else "This conversation has no turn to answer. Give the text of one."
            )
        self._require_working_switch(self.turns, thinking=think)
        asked = self.pending if text is None else (*self.pending, Turn("user", text))
        after = self._rendered(self.turns, map(asdict, asked), thinking=think)
        return chat.continuation("x", chat.with_trace_opened(after) if think else after)

    def probe_of(self, text: str | None) -> range:
        """From where the probe's text starts to the end of the generation prompt."""
        prompt, end = self.prompt(text), len(self.ids)
        found = _text_within(prompt, self.prompt) if text is not None and self.chat.template else None
        return range(end + (found.start if found else 0), end + len(prompt))

    def answer(self, text: str) -> Ids:
        """`text` as the model would write it."""
        return self.chat.encode_reply(text) if self.chat.template else self._pieces(self.turns, (Turn("user", text),))

    def _find(self, turn: int) -> tuple[int, tuple[Turn, ...], int]:
        """The segment that holds a turn, the turns before that segment, and its first position."""
        count = offset = 0
        for place, (turns, lead, last) in enumerate(self.segments):
            if turn < count + len(turns):
                return place, self.turns[:count], offset
            count, offset = count + len(turns), offset + len(lead) + len(last)
        raise IndexError(turn)

    def _segment(self, earlier: tuple[Turn, ...], turns: tuple[Turn, ...]) -> Segment:
        chat, (*before, last) = self.chat, map(asdict, turns)
        if not chat.template:
            lead = self._pieces(earlier, turns[:-1])
            return Segment(turns, lead, self._pieces(earlier, turns)[len(lead) :])
        self._require_working_switch(earlier + turns, thinking=self.thinking)
        encode = partial(chat.continuation, "x") if earlier else chat.encode
        rendered = partial(self._rendered, earlier, thinking=self.thinking)
        if last["role"] != "assistant":
            opening, _, closing = rendered([*before, {**last, "content": SLOT}]).rpartition(SLOT)
            whole = encode(rendered([*before, last]).removesuffix(closing))
            start = Prefix.similarity(whole, encode(opening))
            return Segment(turns, whole[:start], whole[start:])
        is_asked = [turn.role for turn in (earlier + turns)[-2:-1]] == ["user"]
        if is_asked and chat.layout == "as-generated" and not self.thinking:
            opening = rendered(before)
        else:
            opening = rendered([*before, assistant(SLOT), user("x")]).rpartition(SLOT)[0].rstrip(" ")
        return Segment(turns, encode(opening), chat.encode_reply(last["content"]))

    def _rendered(self, earlier: tuple[Turn, ...], messages: Iterable[Message], *, thinking: bool) -> str:
        """The template's text from the end of the last of `earlier`, up to the end of a generation prompt."""
        history = [*map(asdict, earlier[:-1]), *({"role": turn.role, "content": SLOT} for turn in earlier[-1:])]
        text = self.chat.render([*history, *messages], thinking=thinking)
        if earlier and SLOT not in text:
            raise KvspliceError(f"This model's chat template does not show turn {len(earlier) - 1}.")
        return text.partition(SLOT)[2] if earlier else text

    def _pieces(self, earlier: tuple[Turn, ...], turns: tuple[Turn, ...]) -> Ids:
        """Each piece has tokens of its own, so that no token belongs to two turns."""
        chat, pieces = self.chat, [turn.content for turn in turns]
        first = () if earlier else chat.encode_document("") + chat.encode_text("".join(pieces[:1]))
        later = (chat.continuation("\n", chat.guarded_text(piece)) for piece in pieces[not earlier :])
        return first + tuple(chain(*later))

    def _require_working_switch(self, turns: tuple[Turn, ...], *, thinking: bool) -> None:
        if turns[0].role == "system":
            self.chat.require_working_switch(thinking, Surroundings(turns[0].content))


def _text_within(ids: Ids, rendered: Callable[[str], Ids]) -> range | None:
    """The part of `ids` that differs when the template is given two other texts. None if it shows neither."""
    others = (rendered("A"), rendered("B"))
    start = min(Prefix.similarity(ids, other) for other in others)
    stop = len(ids) - min(Postfix.similarity(ids[start:], other[start:]) for other in others)
    return None if others[0] == others[1] else range(start, stop)
