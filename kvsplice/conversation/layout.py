"""A conversation as tokens, and where each turn stands in them. Beds, audits and the Python API all use this one."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from numbers import Integral
from typing import NamedTuple, Self

from rapidfuzz.distance import Postfix, Prefix

from kvsplice.conversation.messages import Json, Prompt, awaits_answer
from kvsplice.conversation.places import Places, in_tokens, shifted
from kvsplice.conversation.rendering import Rendering
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.renderer import user
from kvsplice.interventions.states import Ids


class Stretch(NamedTuple):
    """The tokens of some messages, with each message's place in them."""

    ids: Ids
    places: Places


@dataclass(frozen=True)
class Layout:
    """A conversation's tokens under a chat template, up to the end of its last turn's text.

    The last reply of each `then` stands after the prompt that it would be generated after, and other turns as history.
    """

    chat: Chat
    prompt: Prompt = field(default_factory=lambda: Prompt([]))
    """Its messages, with the tools and variables that the template is given."""
    ids: Ids = ()
    places: Places = ()
    as_served: bool = False
    """Whether tool and reasoning tags in anyone's text become tokens, as on a server."""
    thinking: bool = False
    """Whether it is laid out for a template that switches thinking on in its system prompt."""
    pending: tuple[Json, ...] = ()
    """Turns that are encoded with whatever comes next."""
    last_token: Ids = ()
    """Only a served request has one. Its `ids` run on into the generation prompt, which this token ends."""

    @classmethod
    def of_request(cls, side: Rendering, ids: Ids, *, thinking: bool) -> Self:
        """A request that is ready to be answered. Its last token is left out, since only a fresh one has logits."""
        return cls(
            side.chat, side.prompt, ids[:-1], side.turns_to_answer, side.as_served, thinking, last_token=ids[-1:]
        )

    @property
    def messages(self) -> list[Json]:
        return self.prompt.messages

    @property
    def end(self) -> int:
        """Where its last turn's text ends."""
        return self.text_of(len(self.places) - 1).stop if self.places else 0

    @property
    def reply(self) -> int:
        """The last reply's turn, or else the last turn."""
        replies = (index for index, message in enumerate(self.messages) if message["role"] == "assistant")
        return max(replies, default=len(self.messages) - 1)

    @property
    def thinks_unasked(self) -> bool:
        """Whether the model's turn opens with reasoning, by the user's variables or because it always does."""
        return not self.thinking and _thinks(self.chat, self.prompt)

    def turn_index(self, turn: int | None, whose: str = "this conversation") -> int:
        """From 0. None stands for `reply`, and a negative number counts from the end."""
        if turn is None:
            return self.reply
        count = len(self.messages)
        if isinstance(turn, bool) or not isinstance(turn, Integral) or not -count <= turn < count:
            raise KvspliceError(f"There is no turn {turn!r}: {whose} has 0 to {count - 1}.")
        return int(turn) % count

    def text_of(self, turn: int) -> range:
        """A turn's own tokens, without the template round them."""
        place = self.places[turn]
        if place is None:
            raise _not_shown(turn)
        return place

    def next_text(self, turn: int) -> int:
        """Where the text of the turn after `turn` starts, or else the end of the tokens."""
        end = self.text_of(turn).stop
        return min(
            (place.start for place in self.places[turn + 1 :] if place is not None and place.start >= end),
            default=len(self.ids),
        )

    def then(self, messages: Sequence[Json], written: Ids | None = None) -> Self:
        """With more turns. `written` are the last one's own tokens, if the model generated it."""
        new = [*self.pending, *messages]
        end = self.end
        stretch = self._stretch(new, is_written=written is not None)
        longer = replace(
            self,
            prompt=self.prompt.with_messages([*self.messages, *new]),
            ids=self.ids[:end] + stretch.ids,
            places=self.places + shifted(stretch.places, end),
            pending=(),
            last_token=(),
        )
        return longer if written is None else longer.with_written(written)

    def with_written(self, ids: Ids) -> Self:
        """With `ids` as the tokens of its last turn."""
        start = self.text_of(len(self.places) - 1).start
        return replace(self, ids=self.ids[:start] + ids, places=(*self.places[:-1], range(start, start + len(ids))))

    def with_message(self, turn: int, message: Json) -> Self:
        """With another message as that turn. Every token outside it stays, but for one that merges with its text."""
        place = self.text_of(turn)
        old, new = self._laid_out_with(turn, self.messages[turn]), self._laid_out_with(turn, message)
        if old.ids[_as_slice(old.text_of(turn))] != self.ids[_as_slice(place)]:
            # The model wrote the turn in tokens of its own, which merge with none of the template's.
            old = self._laid_out_with(turn, {**self.messages[turn], "content": "x"})
        old_place, new_place = old.text_of(turn), new.text_of(turn)

        alike_before = Prefix.similarity(old.ids[: old_place.start], new.ids[: new_place.start])
        alike_after = Postfix.similarity(old.ids[old_place.stop :], new.ids[new_place.stop :])
        lead = old.ids[alike_before : old_place.start]
        trail = old.ids[old_place.stop : len(old.ids) - alike_after]
        start, stop = place.start - len(lead), place.stop + len(trail)
        others = [other for index, other in enumerate(self.places) if other is not None and index != turn]
        reaches_another_turn = any(other.start < stop and start < other.stop for other in others)
        if reaches_another_turn or self.ids[start : place.start] != lead or self.ids[place.stop : stop] != trail:
            raise KvspliceError(f"This model's chat template moves turn {turn}, so what follows it cannot be kept.")

        ids = self.ids[:start] + new.ids[alike_before : len(new.ids) - alike_after] + self.ids[stop:]
        places = [
            shifted([other], len(ids) - len(self.ids))[0] if other is not None and other.start >= stop else other
            for other in self.places
        ]
        (places[turn],) = shifted([new_place], start - alike_before)
        return replace(self, prompt=new.prompt, ids=ids, places=tuple(places))

    def probe(self, text: str | None, *, think: bool = False) -> Stretch:
        """All from `end` to where the model answers: any pending turns, and the user's turn `text` if there is one."""
        is_asked = awaits_answer((*self.messages[-1:], *self.pending)[-1]["role"])
        if is_asked and text is not None:
            raise KvspliceError(
                "This conversation ends in a user's turn or a tool's result. Leave out the text to have it answered, "
                "or add a reply."
            )
        if not is_asked and text is None:
            raise KvspliceError("This conversation has no turn to answer. Give the text of one.")
        if self.last_token and not think:
            header = () if self.thinks_unasked else self.chat.answer_header_ids
            return Stretch(self.ids[self.end :] + self.last_token + header, ())
        asked = [*self.pending] if text is None else [*self.pending, user(text)]
        return _probe(self.chat, self._as_key(asked, thinking=think), len(self.messages), think)

    def answer(self, text: str) -> Ids:
        """`text` as the model would open its turn with it."""
        return self.chat.encode_reply(text)

    def _stretch(self, new: list[Json], *, is_written: bool) -> Stretch:
        """From `end` to the end of the last of `new`, or to its start if the model has written it."""
        if is_written:
            new = [*new[:-1], {**new[-1], "content": "x"}]
        side = _side(self.chat, self._as_key(new, thinking=self.thinking))
        as_generated = self.chat.layout == "as-generated" and not self.thinking
        text, places = side.located(side.form_of_last(as_generated=as_generated, is_written=is_written))
        start, last = _end_of(places, len(self.messages) - 1), places[-1]
        if last is None:
            raise _not_shown(len(places) - 1)
        if not is_written:
            return _tokens_between(self.chat, text, start, last.stop, places[len(self.messages) :])
        # The model writes the space that some templates put before a reply.
        end = last.start if as_generated else len(text[: last.start].rstrip(" "))
        ids, before = _tokens_between(self.chat, text, start, end, places[len(self.messages) : -1])
        return Stretch(ids, (*before, range(len(ids), len(ids))))

    def _as_key(self, new: list[Json], *, thinking: bool) -> str:
        """All that the tokens of `new` depend on. What earlier turns say does not matter, so that is left out."""
        earlier = [_abbreviated(message) for message in self.messages]
        messages = [*earlier, *new]
        if messages[0]["role"] == "system" and not self.thinks_unasked:
            self.chat.require_working_switch(thinking, messages[0]["content"])
        switches = dict.fromkeys(self.chat.thinking_switches, True) if thinking else {}
        try:
            return json.dumps([messages, self.prompt.tools, self.prompt.variables | switches, self.as_served])
        except TypeError as error:
            raise KvspliceError(f"Messages, tools and variables hold only JSON values: {error}.") from None

    def _laid_out_with(self, turn: int, message: Json) -> Self:
        """The whole conversation in one `then`, with `message` as that turn."""
        messages = [*self.messages[:turn], message, *self.messages[turn + 1 :]]
        empty = replace(self, prompt=self.prompt.with_messages([]), ids=(), places=(), pending=())
        return empty.then(messages)


@dataclass(frozen=True)
class TextLayout(Layout):
    """A base model's conversation, whose turns are pieces of one text. Each piece has tokens of its own."""

    @property
    def reply(self) -> int:
        return len(self.messages) - 1

    def probe(self, text: str | None, *, think: bool = False) -> Stretch:
        if not text:
            raise KvspliceError("A base model needs some text to go on from.")
        return self._stretch([user(text)], is_written=False)

    def answer(self, text: str) -> Ids:
        return self.chat.continuation("\n", self.chat.guarded_text(text))

    def with_message(self, turn: int, message: Json) -> Self:
        return self._laid_out_with(turn, message)

    def _stretch(self, new: list[Json], *, is_written: bool) -> Stretch:
        ids = () if self.messages else self.chat.encode_document("")
        places: list[range] = []
        for message in new:
            is_first = not (self.messages or places)
            piece = self.chat.encode_text(message["content"]) if is_first else self.answer(message["content"])
            places.append(range(len(ids), len(ids) + len(piece)))
            ids += piece
        return Stretch(ids, tuple(places))


def empty_layout(chat: Chat, prompt: Prompt | None = None, *, thinking: bool = False) -> Layout:
    """With no turns yet. Only the tools and variables of `prompt` are taken."""
    setting = prompt.with_messages([]) if prompt else Prompt([])
    if thinking:
        setting = replace(setting, variables=setting.variables | dict.fromkeys(chat.thinking_switches, True))
    return (Layout if chat.template else TextLayout)(chat, setting, thinking=thinking)


def _thinks(chat: Chat, prompt: Prompt) -> bool:
    return chat.always_thinks or any(prompt.variables.get(switch) for switch in chat.thinking_switches)


def _side(chat: Chat, key: str) -> Rendering:
    messages, tools, variables, as_served = json.loads(key)
    return Rendering(chat, Prompt(messages, tools, variables), as_served=as_served)


@lru_cache(512)
def _probe(chat: Chat, key: str, earlier_turns: int, think: bool) -> Stretch:
    side = _side(chat, key)
    text, places = side.located(side.request_text)
    if think:
        text = chat.with_trace_opened(text)
    if not _thinks(chat, side.prompt):
        text += chat.answer_header
    return _tokens_between(chat, text, _end_of(places, earlier_turns - 1), len(text), places[earlier_turns:])


def _tokens_between(chat: Chat, text: str, start: int, end: int, places: Places) -> Stretch:
    """The tokens of `text` from `start` to `end`. A message that the template has put before them has no place."""
    part = text[start:end]
    ids = chat.continuation("x", part) if start else chat.encode(part)
    within = [None if place is None or place.start < start or place.stop > end else place for place in places]
    return Stretch(ids, in_tokens(chat, part, ids, shifted(within, -start)))


def _end_of(places: Places, turn: int) -> int:
    """Where a turn ends. Turn −1 stands for the start."""
    if turn < 0:
        return 0
    place = places[turn]
    if place is None:
        raise _not_shown(turn)
    return place.stop


def _abbreviated(message: Json) -> Json:
    """Some templates repeat the system text, so that stays."""
    is_kept = message["role"] == "system" or (message.get("tool_calls") and not message["content"].strip())
    return message if is_kept else {**message, "content": "x"}


def _as_slice(place: range) -> slice:
    return slice(place.start, place.stop)


def _not_shown(turn: int) -> KvspliceError:
    return KvspliceError(f"This model's chat template does not show turn {turn}.")
