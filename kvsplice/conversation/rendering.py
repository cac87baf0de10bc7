"""Some messages under a model's chat template: their text and tokens in each form that a server meets them in."""

from __future__ import annotations

from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

from rapidfuzz.distance import Postfix, Prefix

from kvsplice.conversation.messages import MAX_TOKENS, Json, Prompt, awaits_answer
from kvsplice.conversation.places import (
    Marked,
    Places,
    Render,
    in_tokens,
    marked,
    position_map,
    reply_format,
    reply_places,
    turn_places,
)
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.renderer import SLOT, assistant, results_for, user
from kvsplice.interventions.states import Ids

# Text past this is refused without being tokenised.
_MAX_CHARACTERS = 32 * MAX_TOKENS


def shared(ours: Ids, theirs: Ids) -> int:
    """The length of the common prefix."""
    return Prefix.similarity(ours, theirs)


def require_conversations(chat: Chat) -> None:
    """Refuse a template that does not show a plain exchange of text."""
    try:
        exchange = [user("x"), assistant("x"), user("x")]
        shown = marked(lambda messages: chat.render_request(messages, None, {}, prompt=True), exchange).ends
        cause = "" if len(shown) == len(exchange) else "it leaves out messages whose content is plain text"
    except KvspliceError as error:
        cause = str(error).rstrip(".")
    if cause:
        raise KvspliceError(f"The chat template of {chat.checkpoint.name} cannot be audited: {cause}.")


def cut_into_turns(chat: Chat, ids: Ids, *also_at: int) -> list[range]:
    """Cut after each end-of-turn token and the line break that follows it."""
    cuts = {0, len(ids), *(cut for cut in also_at if cut < len(ids))}
    cuts.update(after_closer(chat, ids, index) for index, token in enumerate(ids) if token in chat.stops)
    return [range(start, end) for start, end in pairwise(sorted(cuts))]


def after_closer(chat: Chat, ids: Ids, position: int) -> int:
    """Past an end-of-turn token at `position` and the line break that follows it, if there is one."""
    if position >= len(ids) or ids[position] not in chat.stops:
        return position
    return position + 1 + (position + 1 < len(ids) and not chat.decode(ids[position + 1 : position + 2]).strip())


def before_closers(chat: Chat, ids: Ids, position: int) -> int:
    """Back from `position` to the first of the end-of-turn tokens just before it, if there are any."""
    for index in reversed(range(position)):
        if ids[index] in chat.stops:
            position = index
        elif chat.decode(ids[index : index + 1]).strip():
            break
    return position


class Start(NamedTuple):
    """Where a message starts."""

    position: int
    closing: Ids = ()
    """What would have ended the conversation there without it, as where two results share a turn."""


class Rendering:
    """Some messages in tokens. Each property renders them a fixed number of times, however many they are.

    With `as_served`, tool and reasoning tags in anyone's text become tokens, as on a server.
    """

    def __init__(self, chat: Chat, prompt: Prompt, *, as_served: bool = True) -> None:
        self.chat, self.prompt, self.messages, self.as_served = chat, prompt, prompt.messages, as_served

    def with_messages(self, messages: list[Json]) -> Rendering:
        return Rendering(self.chat, self.prompt.with_messages(messages), as_served=self.as_served)

    def text(self, messages: list[Json], *, to_answer: bool = False) -> str:
        """Any messages, under this side's tools and variables. `to_answer` adds the generation prompt."""
        tools, variables = self.prompt.tools, self.prompt.variables
        return self.chat.render_request(messages, tools, variables, prompt=to_answer, as_served=self.as_served)

    def request_text(self, messages: list[Json]) -> str:
        return self.text(messages, to_answer=True)

    def generated_text(self, messages: list[Json]) -> str:
        """With a last reply after the very prompt that it was generated after, which a template may write otherwise."""
        *earlier, reply = messages
        as_written = self.text(messages)
        if reply["role"] != "assistant" or not earlier or not awaits_answer(earlier[-1]["role"]):
            return as_written
        try:
            prompt = self.request_text(earlier)
            header = self.text([*earlier, assistant(SLOT)]).partition(SLOT)[0].rstrip(" ")
        except KvspliceError:
            return as_written
        replies, written = reply_format(self.chat), as_written.removeprefix(header)
        has_trace = replies.trace_tags and replies.trace_tags[1] in written
        if header.startswith(prompt.rstrip(" ")) or not as_written.startswith(header) or has_trace:
            return as_written
        if replies.trace_tags and replies.is_in_trace(prompt):
            opening, closing = replies.trace_tags
            thought = reply.get("reasoning_content") or reply["content"].rpartition(closing)[0].removeprefix(opening)
            written = self.chat.guarded(thought) + closing + written
        return prompt + written

    def history_text(self, messages: list[Json]) -> str:
        """With another user turn after them."""
        return self.request_text(_followed(messages))

    def form_of_last(self, *, as_generated: bool, is_written: bool) -> Render:
        """How the messages are rendered when the last is to stay in a cache. The model may have written it itself."""
        if awaits_answer(self.messages[-1]["role"]):
            return self.request_text
        is_asked = len(self.messages) > 1 and awaits_answer(self.messages[-2]["role"])
        if not (as_generated and is_asked and self.messages[-1]["role"] == "assistant"):
            return self.history_text
        if not is_written:
            return self.generated_text
        return lambda messages: self.request_text(messages[:-1]) + self.chat.answer_header + messages[-1]["content"]

    def located(self, render: Render) -> tuple[str, Places]:
        """The messages' text in one form, and each one's characters in it."""
        text, shown = render(self.messages), marked(render, self.messages)
        places = turn_places(self.chat, self.request_text, self.messages, shown)
        if text == shown.text:
            return text, places
        # A mark can change what a template does.
        moved = position_map(shown.text, text)
        return text, tuple(None if place is None else range(moved(place.start), moved(place.stop)) for place in places)

    def turns_in(self, ids: Ids, render: Render) -> Places:
        """Each message's tokens among `ids`, which are the messages in that form, or the start of them."""
        text, places = self.located(render)
        return in_tokens(self.chat, text, ids, places)

    @cached_property
    def turns_to_answer(self) -> Places:
        """Each message's tokens in `to_answer`."""
        places = turn_places(self.chat, self.request_text, self.messages, self.marked)
        return in_tokens(self.chat, self.marked.text, self.to_answer, places)

    @cached_property
    def marked(self) -> Marked:
        """With the generation prompt, where the last message is one to answer."""
        return marked(partial(self.text, to_answer=awaits_answer(self.messages[-1]["role"])), self.messages)

    @cached_property
    def text_as_written(self) -> str:
        return self.text(self.messages)

    @cached_property
    def as_written(self) -> Ids:
        return self._encode(self.text_as_written)

    @cached_property
    def text_to_answer(self) -> str:
        return self.text(self.messages, to_answer=True)

    @cached_property
    def to_answer(self) -> Ids:
        return self._encode(self.text_to_answer)

    @cached_property
    def body(self) -> int:
        """Where the generation prompt starts. Where a template has none, the last token stands for it."""
        return min(shared(self.as_written, self.to_answer), len(self.to_answer) - 1)

    @cached_property
    def as_generated(self) -> Ids:
        text = self.generated_text(self.messages)
        return self.as_written if text == self.text_as_written else self._encode(text)

    @cached_property
    def as_history(self) -> Ids:
        """The messages as the template renders them once another user turn follows."""
        longer = self.with_messages(_followed(self.messages))
        try:
            if shared(longer.to_answer, self.as_written) == len(self.as_written):
                return self.as_written
            position, closing = longer.start_of(len(self.messages))
        except KvspliceError:
            return self.as_written
        return longer.to_answer[: after_closer(self.chat, longer.to_answer, position) if closing else position]

    @cached_property
    def preamble(self) -> int:
        """Where the first user message starts, if system text or tools share its turn. Otherwise 0."""
        chat = self.chat
        first = next((index for index, message in enumerate(self.messages) if message["role"] == "user"), None)
        if first is None:
            return 0
        start = shared(self._before_user(first), self.as_written)
        markup = {*chat.probe_turn(""), *chat.encode_document("")}
        in_its_turn = self._since_last_stop(self.as_written[:start])
        return 0 if markup.issuperset(in_its_turn) else start

    def replies(self) -> list[range]:
        """What the model would have written of `to_answer`: each reply after its header, up to its end token."""
        written = [place for _, place in reply_places(self.chat, self.request_text, self.messages, self.marked)]
        return [place for place in in_tokens(self.chat, self.marked.text, self.to_answer, written) if place]

    def start_of(self, message: int) -> Start:
        """In `to_answer`. It is where the conversation parts from the one that ends just before that message."""
        if message == len(self.messages):
            return Start(self.body)
        ids, (text, ends) = self.to_answer, self.marked
        # Some templates move the opening system text into the last turn.
        opened = next((index for index in range(message) if self.messages[index]["role"] != "system"), 0)
        last = max((part for part in ends if opened <= part.message < message), key=ends.__getitem__, default=None)
        if last is None:
            return self._first_start(message)
        following = self.chat.continuation("x", text[ends[last] :])
        try:
            alone = marked(self.text, self.messages[:message])
        except KvspliceError:
            alone = Marked("", {})
        if last in alone.ends:
            ending = self.chat.continuation("x", alone.text[alone.ends[last] :])
        elif all(earlier["role"] == "system" for earlier in self.messages[:message]):
            return self._first_start(message)
        else:
            ending = following[: cut_into_turns(self.chat, following)[0].stop]
        alike = shared(ending, following)
        return Start(len(ids) - min(len(following) - alike, Postfix.similarity(ids, following)), ending[alike:])

    def _first_start(self, message: int) -> Start:
        """The cache already starts with what opens every conversation: a system turn, or a BOS."""
        chat, before = self.chat, self._before_user(message)
        ending = chat.continuation("x", self.text([user("x"), assistant(SLOT)]).partition(SLOT)[2])
        between = chat.continuation("x", self.text([user("x"), assistant(SLOT), user(SLOT)]).split(SLOT)[1].rstrip(" "))
        alike = shared(ending, between)
        if between[alike:] and Postfix.similarity(before, between) >= len(between) - alike:
            return Start(min(len(before) - len(between) + alike, shared(before, self.to_answer)), ending[alike:])
        return Start(shared(self.to_answer, chat.encode_document("")))

    def _before_user(self, message: int) -> Ids:
        """All before the text of a user's message in that place."""
        return self.chat.encode(self.text([*self.messages[:message], user(SLOT)]).partition(SLOT)[0].rstrip(" "))

    def _since_last_stop(self, ids: Ids) -> Ids:
        last = max((index for index, token in enumerate(ids) if token in self.chat.stops), default=-1)
        return ids[last + 1 :]

    def _encode(self, text: str) -> Ids:
        ids = self.chat.encode(text) if len(text) <= _MAX_CHARACTERS else None
        if ids is None or len(ids) > MAX_TOKENS:
            raise KvspliceError(f"This transcript is longer than the limit of {MAX_TOKENS:,} tokens.")
        return ids


def _followed(messages: list[Json]) -> list[Json]:
    """With the fewest messages that lead on to another user turn."""
    results = results_for(messages[-1], "x")
    reply = [assistant("x")] if results or awaits_answer(messages[-1]["role"]) else []
    return [*messages, *results, *reply, user("x")]
