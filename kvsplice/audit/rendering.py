"""One side of a case under a model's chat template: its tokens, and where its turns, replies and messages lie."""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise

from rapidfuzz.distance import Prefix

from kvsplice.audit.cases import MAX_TOKENS
from kvsplice.audit.messages import Json, Prompt, awaits_answer
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.renderer import SLOT, assistant, user
from kvsplice.interventions.states import Ids

# Text past this is refused without being tokenised.
_MAX_CHARACTERS = 32 * MAX_TOKENS
# With blank reasoning, a template that opens a reply with a think block still does.
_REPLY_SLOT = {**assistant(SLOT), "reasoning_content": "\n"}


def shared(ours: Ids, theirs: Ids) -> int:
    """The length of the common prefix."""
    return Prefix.similarity(ours, theirs)


def cut_into_turns(chat: Chat, ids: Ids, *also_at: int) -> list[range]:
    """Cut after each end-of-turn token and the line break that follows it."""
    cuts = {0, len(ids), *(cut for cut in also_at if cut < len(ids))}
    for end in (index + 1 for index, token in enumerate(ids) if token in chat.stops):
        space_follows = end < len(ids) and not chat.decode(ids[end : end + 1]).strip()
        cuts.add(end + 1 if space_follows else end)
    return [range(start, end) for start, end in pairwise(sorted(cuts))]


class Rendering:
    """Each property renders the conversation a fixed number of times, however long it is."""

    def __init__(self, chat: Chat, prompt: Prompt) -> None:
        self.chat, self.prompt, self.messages = chat, prompt, prompt.messages

    def text(self, messages: list[Json], *, to_answer: bool = False) -> str:
        """Any messages, under this side's tools and variables. `to_answer` adds the generation prompt."""
        return self.chat.render_as_served(messages, self.prompt.tools, self.prompt.variables, prompt=to_answer)

    @cached_property
    def as_written(self) -> Ids:
        return self._encode(self.text(self.messages))

    @cached_property
    def text_to_answer(self) -> str:
        return self.text(self.messages, to_answer=True) + self.answer_header

    @cached_property
    def answer_header(self) -> str:
        """What a template with channels puts between its generation prompt and an answer. Most have none."""
        question = [user("x")]
        return self.chat.render(question).removeprefix(self.chat.render_as_served(question, None, {}, prompt=True))

    @cached_property
    def to_answer(self) -> Ids:
        return self._encode(self.text_to_answer)

    @cached_property
    def body(self) -> int:
        """Where the generation prompt starts. Where a template has none, the last token stands for it."""
        return min(shared(self.as_written, self.to_answer), len(self.to_answer) - 1)

    @cached_property
    def as_history(self) -> Ids:
        """The messages as the template renders them once another user turn follows."""
        follow_up = [assistant(SLOT), user("x")] if awaits_answer(self.messages[-1]["role"]) else [user("x")]
        ids = self.chat.encode(self.text([*self.messages, *follow_up]).partition(SLOT)[0])
        if shared(ids, self.as_written) == len(self.as_written):
            return self.as_written
        own_turns = cut_into_turns(self.chat, ids)[: len(cut_into_turns(self.chat, self.as_written))]
        return ids[: own_turns[-1].stop]

    @cached_property
    def preamble(self) -> int:
        """Where the first user message starts, if system text or tools share its turn. Otherwise 0."""
        chat = self.chat
        first = next((index for index, message in enumerate(self.messages) if message["role"] == "user"), None)
        if first is None:
            return 0
        before = self.text([*self.messages[:first], user(SLOT)]).partition(SLOT)[0]
        start = shared(chat.encode(before.rstrip(" ")), self.as_written)
        markup = {*chat.probe_turn(""), *chat.encode_document("")}
        in_its_turn = self._since_last_stop(self.as_written[:start])
        return 0 if markup.issuperset(in_its_turn) else start

    def replies(self) -> list[range]:
        """Each assistant turn of `to_answer` as the model would write it: after its header, up to its end token."""
        chat, ids = self.chat, self.to_answer
        if chat.probe_turn("x")[0] not in chat.stops:
            raise KvspliceError("keep-replies needs a template that closes each reply with an end-of-turn token.")
        stops = [index for index, token in enumerate(ids[: self.body + 1]) if token in chat.stops]
        slotted = [_REPLY_SLOT if message["role"] == "assistant" else message for message in self.messages]
        spans, turn = [], 0
        # The stop tokens before a slot say which turn is that reply's, and the text after the last is its header.
        for between in self.text(slotted, to_answer=True).split(SLOT)[:-1]:
            lead = chat.encode(between.rstrip(" "))
            turn += sum(token in chat.stops for token in lead)
            if turn >= len(stops):
                break
            turn_start = stops[turn - 1] + 1 if turn else 0
            header = shared(self._since_last_stop(lead), ids[turn_start : stops[turn]])
            spans.append(range(turn_start + header, stops[turn]))
        return spans

    def start_of(self, message: int) -> tuple[int, Ids]:
        """Where a message starts in `to_answer`, and the tokens that would have closed its turn without it.

        Some templates put several messages in one turn: parallel tool results, or a question and its reply.
        """
        chat, ids = self.chat, self.to_answer
        if message == len(self.messages):
            return self.body, ()
        turns = cut_into_turns(chat, ids[: self.body])
        turns_with_it = len(cut_into_turns(chat, self._opening(message + 1)))
        before = self._opening(message)
        if not before:
            # The cache already starts with what opens every conversation: a system turn, or a BOS.
            return turns[0].stop if turns_with_it > 1 else shared(ids, chat.encode_document("")), ()
        earlier = cut_into_turns(chat, before)
        turn = turns[min(len(earlier), len(turns)) - 1]
        if turns_with_it > len(earlier):
            # A space after the end-of-turn token may belong to the next message.
            return turn.stop if before[-1] == ids[turn.stop - 1] else turn.stop - 1, ()
        last = before[earlier[-1].start :]
        alike = shared(last, ids[turn.start : turn.stop])
        return turn.start + alike, last[alike:]

    def _opening(self, count: int) -> Ids:
        """The first messages alone. Nothing, if they are system text that the template will not show alone."""
        messages = self.messages[:count]
        try:
            return self._encode(self.text(messages)) if messages else ()
        except KvspliceError:
            if all(message["role"] == "system" for message in messages):
                return ()
            raise

    def _since_last_stop(self, ids: Ids) -> Ids:
        last = max((index for index, token in enumerate(ids) if token in self.chat.stops), default=-1)
        return ids[last + 1 :]

    def _encode(self, text: str) -> Ids:
        ids = self.chat.encode(text) if len(text) <= _MAX_CHARACTERS else None
        if ids is None or len(ids) > MAX_TOKENS:
            raise KvspliceError(f"This transcript is longer than the limit of {MAX_TOKENS:,} tokens.")
        return ids
