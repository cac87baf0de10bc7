"""Pairs each request of a log with the one before it in its own conversation."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from rapidfuzz.distance import Prefix

from kvsplice.conversation.history import is_sent_again, reply_to, what_it_says
from kvsplice.conversation.messages import Json

# How many of the latest requests are looked at, among those that hold a message. It keeps the work linear.
_LATEST = 16
# What it is worth, in shared messages, that a request carries the answer to another that nothing has followed yet.
_ANSWERED = 1.5


@dataclass(eq=False)
class LoggedRequest:
    """A request, with its place in its conversation once it is paired."""

    place: int
    """In order of time."""
    messages: list[Json]
    earlier: LoggedRequest | None = field(default=None, repr=False)
    later: LoggedRequest | None = field(default=None, repr=False)
    """The first that goes on from it. Any other is a branch."""

    @cached_property
    def turns(self) -> list[str]:
        """Without the system text, which conversations share. An agent may mask a result, but keeps its call's id."""
        turns = (message for message in self.messages if message["role"] != "system")
        return [f"tool {turn['tool_call_id']}" if turn.get("tool_call_id") else what_it_says(turn) for turn in turns]

    @cached_property
    def last_reply(self) -> int | None:
        """Its index in `turns`."""
        roles = [message["role"] for message in self.messages if message["role"] != "system"]
        return max((index for index, role in enumerate(roles) if role == "assistant"), default=None)

    @property
    def system_text(self) -> str:
        return self.messages[0]["content"] if self.messages[0]["role"] == "system" else ""

    def follow(self, earlier: LoggedRequest | None) -> None:
        if earlier:
            self.earlier, earlier.later = earlier, earlier.later or self


def pair_continuations(requests: Sequence[LoggedRequest]) -> None:
    """Pair each request that carries an earlier one's turns. They are in order of time."""
    holders: dict[str, deque[LoggedRequest]] = defaultdict(partial(deque, maxlen=_LATEST))
    for index, request in enumerate(requests):
        if request.last_reply is not None:
            request.follow(_continued(request, holders, requests[max(0, index - _LATEST) : index]))
        for turn in set(request.turns):
            holders[turn].append(request)


def pair_replacements(requests: Sequence[LoggedRequest], *, in_one_session: bool) -> None:
    """Of the requests that are still alone, pair each that takes the place of one from which nothing goes on.

    It may be that one, edited and sent again. Within a session it may be anything under much the same system text.
    """
    for index, request in enumerate(requests):
        if not request.earlier:
            ended = [other for other in reversed(requests[max(0, index - _LATEST) : index]) if not other.later]
            replaced = [other for other in ended if is_sent_again(other.messages, request.messages)]
            replaced += [other for other in ended if in_one_session and _are_of_one_agent(other, request)]
            request.follow(next(iter(replaced), None))


def is_next_step(earlier: LoggedRequest, request: LoggedRequest) -> bool:
    """Whether its last reply answers `earlier`, so that no request of their conversation lies between them."""
    reply = reply_to(earlier.messages, request.messages)
    return reply is not None and all(message["role"] != "assistant" for message in request.messages[reply + 1 :])


def _are_of_one_agent(one: LoggedRequest, other: LoggedRequest) -> bool:
    """A session also holds requests on the side, such as for a title, which have their own system text."""
    texts = one.system_text, other.system_text
    return texts[0] == texts[1] or 2 * Prefix.similarity(*texts) > min(map(len, texts))


def _continued(
    request: LoggedRequest, holders: dict[str, deque[LoggedRequest]], latest: Sequence[LoggedRequest]
) -> LoggedRequest | None:
    """The request that holds most of what it had said before its last reply, and of equal ones the latest.

    Later turns only break ties, since another run of the same script holds those too.
    """
    asked = set(request.turns[: request.last_reply])
    shared = Counter(other for turn in set(request.turns) for other in holders[turn])
    scores = dict.fromkeys(shared, 0.0) | Counter(other for turn in asked for other in holders[turn])
    answered = [other for other in shared if not other.later and other.turns[-1] in asked]
    if not answered:
        # The turns that it answers may have been edited, so that they are not among the shared ones.
        answered = [other for other in latest if not other.later and reply_to(other.messages, request.messages)]
    scores |= {other: scores.get(other, 0) + _ANSWERED for other in answered}
    best_first = sorted(scores, key=lambda other: (scores[other], shared[other], other.place), reverse=True)
    return next((other for other in best_first[:_LATEST] if other in answered or _are_alike(other, request)), None)


def _are_alike(one: LoggedRequest, other: LoggedRequest) -> bool:
    """Whether they open alike, or either has most of its turns or text in the other. A stock reply is not enough."""
    if one.turns[0] == other.turns[0] and one.turns[0].startswith("user"):
        return True
    sides = set(one.turns), set(other.turns)
    shared = sides[0] & sides[1]
    return any(2 * len(shared) > len(side) or 2 * sum(map(len, shared)) > sum(map(len, side)) for side in sides)
