"""One side of a case under a model's chat template: its tokens, and where its turns, replies and messages lie.

Those places are found by rendering it once more, with a mark after each part of each message.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein, Postfix, Prefix

from kvsplice.conversation.messages import MAX_TOKENS, Json, Prompt, awaits_answer
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.renderer import SLOT, assistant, calling, results_for, user
from kvsplice.interventions.models.replies import ReplyFormat
from kvsplice.interventions.models.thinking import REASONING_KEYS
from kvsplice.interventions.states import Ids

CONTENT, CALL, REASONING = "content", "call", "reasoning"
# Plain letters, which no filter of a template escapes.
_MARK = re.compile(rf"Zq(\d+)({CONTENT}|{CALL}|{REASONING})(\d+)qZ")

# Text past this is refused without being tokenised.
_MAX_CHARACTERS = 32 * MAX_TOKENS


class MessagePart(NamedTuple):
    """A message's content, its reasoning, or one of its calls."""

    message: int
    kind: str
    call: int = 0


class Marked(NamedTuple):
    text: str
    """Without the marks."""
    ends: dict[MessagePart, int]
    """Where each part that the template shows ends, in the order of `text`. For a call, that is after its name."""


def marked(render: Callable[[list[Json]], str], messages: list[Json]) -> Marked:
    text = render([_with_marks(message, index) for index, message in enumerate(messages)])
    ends: dict[MessagePart, int] = {}
    removed = 0
    for mark in _MARK.finditer(text):
        ends.setdefault(MessagePart(int(mark[1]), mark[2], int(mark[3])), mark.start() - removed)
        removed += len(mark[0])
    return Marked(_MARK.sub("", text), ends)


def position_map(source: Sequence[Hashable], target: Sequence[Hashable]) -> Callable[[int], int]:
    """From a position in `source` to the same place in `target`, which differs from it in a few spots at most."""
    steps = Levenshtein.opcodes(source, target, score_hint=64).as_list()
    starts = [step[1] for step in steps]

    def moved(position: int) -> int:
        if not steps:
            return 0
        _, start, _, new_start, new_end = steps[bisect_right(starts, position) - 1]
        return int(min(new_start + position - start, new_end))

    return moved


def _with_marks(message: Json, index: int) -> Json:
    def ending_in_mark(text: str, kind: str, call: int = 0) -> str:
        core = text.rstrip()  # Templates trim.
        return f"{core}Zq{index}{kind}{call}qZ{text[len(core) :]}"

    changed = {
        key: ending_in_mark(text, REASONING) for key in REASONING_KEYS if _has_text(text := message.get(key, ""))
    }
    # A template may refuse text beside a call, so an empty message gets a mark only where it has no call.
    if message["content"].strip() or not message.get("tool_calls"):
        changed["content"] = ending_in_mark(message["content"], CONTENT)
    calls = [
        {**call, "function": {**call["function"], "name": ending_in_mark(call["function"]["name"], CALL, number)}}
        for number, call in enumerate(message.get("tool_calls", []))
    ]
    return {**message, **changed, **({"tool_calls": calls} if calls else {})}


def _has_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def shared(ours: Ids, theirs: Ids) -> int:
    """The length of the common prefix."""
    return Prefix.similarity(ours, theirs)


@lru_cache(4)
def reply_format(chat: Chat) -> ReplyFormat:
    return ReplyFormat(chat)


def require_conversations(chat: Chat) -> None:
    """Refuse a template that does not show a plain exchange of text."""
    try:
        exchange = [user("x"), assistant("x"), user("x")]
        shown = marked(lambda messages: chat.render_as_served(messages, None, {}, prompt=True), exchange).ends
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
    """One side of a case in tokens. Each property renders it a fixed number of times, however long it is."""

    def __init__(self, chat: Chat, prompt: Prompt) -> None:
        self.chat, self.prompt, self.messages = chat, prompt, prompt.messages
        self._leads: dict[str, str] = {}

    def text(self, messages: list[Json], *, to_answer: bool = False) -> str:
        """Any messages, under this side's tools and variables. `to_answer` adds the generation prompt."""
        return self.chat.render_as_served(messages, self.prompt.tools, self.prompt.variables, prompt=to_answer)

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
        """With a last reply after the very prompt that it was generated after, which a template may write otherwise."""
        *earlier, reply = self.messages
        if reply["role"] != "assistant" or not earlier or not awaits_answer(earlier[-1]["role"]):
            return self.as_written
        try:
            prompt, header = (
                self.text(earlier, to_answer=True),
                self.text([*earlier, assistant(SLOT)]).partition(SLOT)[0],
            )
        except KvspliceError:
            return self.as_written
        header, replies = header.rstrip(" "), reply_format(self.chat)
        written = self.text_as_written.removeprefix(header)
        has_trace = replies.trace_tags and replies.trace_tags[1] in written
        if header.startswith(prompt.rstrip(" ")) or not self.text_as_written.startswith(header) or has_trace:
            return self.as_written
        if replies.trace_tags and replies.is_in_trace(prompt):
            opening, closing = replies.trace_tags
            thought = reply.get("reasoning_content") or reply["content"].rpartition(closing)[0].removeprefix(opening)
            written = self.chat.guarded(thought) + closing + written
        return self._encode(prompt + written)

    @cached_property
    def as_history(self) -> Ids:
        """The messages as the template renders them once another user turn follows."""
        last = self.messages[-1]
        results = results_for(last, "x")
        reply = [assistant("x")] if results or awaits_answer(last["role"]) else []
        longer = Rendering(self.chat, self.prompt.with_messages([*self.messages, *results, *reply, user("x")]))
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
        (text, ends), ids, pieces = self.marked, self.to_answer, self.chat.pieces(self.to_answer)
        in_pieces, token_ends = position_map(text, "".join(pieces)), list(accumulate(map(len, pieces)))
        stops = [index for index, token in enumerate(ids) if token in self.chat.stops] + [len(ids)]
        syntax = reply_format(self.chat).call_syntax

        def token_at(offset: int) -> int:
            return bisect_right(token_ends, in_pieces(offset))

        # A template may show a tool's result in the middle of a reply, so a reply may have several runs of parts.
        runs = [list(parts) for _, parts in groupby(ends, key=lambda part: part.message)]
        spans = []
        for before, run, after in zip([None, *runs], runs, [*runs[1:], None], strict=False):
            if self.messages[run[0].message]["role"] != "assistant":
                continue
            first, last, limit = ends[run[0]], ends[run[-1]], ends[after[0]] if after else len(text)
            start = ends[before[-1]] if before else 0
            lead = self._lead_after(self.messages[before[-1].message]["role"]) if before else ""
            start += Prefix.similarity(text[start:first], lead) or max(0, first - start - self._length(run[0]))
            stop = stops[bisect_left(stops, token_at(last - 1) + 1)]
            if stop >= token_at(limit - 1):
                closed = text.find(syntax.closer, last, limit) if syntax and run[-1].kind == CALL else -1
                stop = token_at((closed + len(syntax.closer) if syntax and closed >= 0 else last) - 1) + 1
            spans.append(range(token_at(start), stop))
        return spans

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

    def _lead_after(self, role: str) -> str:
        """What stands between the text of a message in `role` and the reply that the model writes to it."""
        if role not in self._leads:
            call = calling(("f", {}))
            messages = [user("x"), call, *results_for(call, SLOT)] if role == "tool" else [user(SLOT)]
            try:
                self._leads[role] = self.text(messages, to_answer=True).partition(SLOT)[2]
            except KvspliceError:
                self._leads[role] = ""
        return self._leads[role]

    def _length(self, part: MessagePart) -> int:
        message = self.messages[part.message]
        if part.kind == CALL:
            return len(message["tool_calls"][part.call]["function"]["name"])
        return len(message.get("content" if part.kind == CONTENT else "reasoning_content", "").strip())

    def _since_last_stop(self, ids: Ids) -> Ids:
        last = max((index for index, token in enumerate(ids) if token in self.chat.stops), default=-1)
        return ids[last + 1 :]

    def _encode(self, text: str) -> Ids:
        ids = self.chat.encode(text) if len(text) <= _MAX_CHARACTERS else None
        if ids is None or len(ids) > MAX_TOKENS:
            raise KvspliceError(f"This transcript is longer than the limit of {MAX_TOKENS:,} tokens.")
        return ids
