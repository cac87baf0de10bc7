"""Before any trial: which requests does the server take whole, do they reach its cache, and how fast is it?"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pydantic import Field

from kvsplice.client.connection import Rejected, Stream
from kvsplice.client.filler import cut_passage, new_nonce, passage
from kvsplice.client.replies import Reply
from kvsplice.client.server import FEW_TOKENS, Server
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.renderer import user
from kvsplice.servers.conditions import SHORTEST_PASSAGE, Conditions
from kvsplice.servers.hybrids import may_be_hybrid
from kvsplice.servers.scenarios import (
    ABANDONED,
    FILLER,
    OVERFLOW,
    SCENARIOS,
    ChatMessages,
    Draw,
    Requests,
    least_tokens,
)
from kvsplice.servers.words import KINDS
from kvsplice.store.server import Frozen

DEFAULT_PASSAGE, DEFAULT_LONGEST = 256, 4096
FITTING_REQUESTS = 80
"""A fit sends no more."""
_REUSE_TRIES = 4
# Where replicas are chosen at random, all the tries may miss the right one.
_ROUNDS_WITH_REPLICAS = 4
# Two blocks of the largest size that a server is known to cache in.
_LONGEST_PASSAGE = 4200
_PADDING = 24
# What an overflowing history leaves free, for the lengths of its word and its nonce.
_SPARE_TOKENS = 12
# What a trial adds to its drawn length: a share for the system text, and then the secret, tools and a long answer.
_OVERHEAD_SHARE, _OVERHEAD_TOKENS = 0.2, 450
_ROOM_STEPS = 6
# Points this many words apart lie in three blocks of 16 tokens, but never in three of a recurrent state's chunks of 64.
_REWOUND_TO = (100, 80, 60)
_TIMED_TOKENS = 1024
# Two replicas that are chosen at random pass for one in one of 32 checks.
_REPLICA_TRIES = 5
_LEAST_TIMED_SECONDS = 0.1


class Fit(Frozen):
    """How a check was fitted to its server."""

    passage_tokens: int
    """The length that a plain trial uses."""
    counted: bool
    """Whether the server's counts of tokens show that it takes prompts of that length whole."""
    reuses: bool | None
    """Whether it reuses a conversation of that length that goes on. None if it does not say."""
    reuses_by_time: bool | None = None
    """Where it does not say, whether such a conversation is much faster. None if it is too fast to tell."""
    has_replicas: bool | None = None
    """Whether a conversation that goes on does not always meet its cache. None if the server does not say."""
    longest_tokens: int = 0
    """The greatest length that is drawn. 0 if the context has room for plain trials alone."""
    tool_choice: str | None = None
    """With which it takes tools. None if it takes none."""
    streams: bool = True
    may_be_hybrid: bool = True
    seconds: float = 0.4
    seconds_per_token: float = 0
    """With `seconds`, how long it takes to begin an answer."""
    context_tokens: int | None = None
    fillers: int = 0
    left_out: dict[str, str] = Field(default_factory=dict)
    """By scenario, why it is not put to this server."""
    requests: int = FITTING_REQUESTS
    """How many the fit took."""

    @property
    def _rounds(self) -> int:
        return _ROUNDS_WITH_REPLICAS if self.has_replicas else 1

    @property
    def retest_requests(self) -> int:
        """`still_reuses` sends no more."""
        return self._rounds * (1 + _REUSE_TRIES)

    def still_reuses(self, server: Server) -> bool:
        return any(reuses(server, self.passage_tokens) for _ in range(self._rounds))


class Wanted(NamedTuple):
    """What a check asks of its fit."""

    scenarios: Sequence[str]
    passage_tokens: int | None
    """One that the user gave grows only if the server says that it is too short."""
    longest_tokens: int
    context_tokens: int | None
    hang_ups: bool
    """Whether the user asked for abandoned streams, whatever the model."""


def fit_to(server: Server, wanted: Wanted) -> Fit:
    sent_before = server.requests
    fitter = _Fitter(server, [name for name in wanted.scenarios if name != OVERFLOW])
    length, was_cut, reused = fitter.passage(wanted.passage_tokens)
    longest = 0 if was_cut else fitter.room(max(wanted.longest_tokens, length), length)
    timed = max(length, min(longest, _TIMED_TOKENS))
    fit = Fit(
        passage_tokens=length,
        counted=fitter.counts,
        reuses=reused,
        reuses_by_time=fitter.reuses_by_time(timed) if reused is None else None,
        has_replicas=fitter.has_replicas(length) if reused else None,
        longest_tokens=longest,
        tool_choice=fitter.tool_choice() if longest else None,
        streams=fitter.streams(),
        may_be_hybrid=may_be_hybrid(server.model, rewinds=bool(reused) and fitter.rewinds()),
        seconds=fitter.seconds,
        seconds_per_token=fitter.reading_seconds(timed) / timed,
    )
    left_out, context, fillers = {}, None, 0
    if ABANDONED in wanted.scenarios and not fit.streams:
        left_out[ABANDONED] = "it refuses to stream"
    elif ABANDONED in wanted.scenarios and fit.may_be_hybrid and not wanted.hang_ups:
        left_out[ABANDONED] = "its model may be a hybrid, whose server that can bring down: --risky sends it"
    if OVERFLOW in wanted.scenarios:
        context = wanted.context_tokens or (fitter.cut_length() if was_cut else None)
        fillers, obstacle = (
            fitter.overflow(context) if context else (0, "its context's size is unknown: give --context-tokens")
        )
        left_out |= {OVERFLOW: obstacle} if obstacle else {}
    overflow = {"context_tokens": context, "fillers": fillers}
    return fit.model_copy(update={**overflow, "left_out": left_out, "requests": server.requests - sent_before})


def reuses(server: Server, passage_tokens: int, tries: int = _REUSE_TRIES) -> bool | None:
    """Whether the server says that it reuses a conversation which goes on. None if it gives no count."""
    first, *later = _going_on(passage_tokens)
    reported = None
    try:
        _ask(server, first)
        for messages in later[:tries]:
            if (count := _ask(server, messages).cached_tokens) is not None:
                if 2 * count >= passage_tokens:
                    return True
                reported = False
    except Rejected:
        return None
    return reported


def _going_on(passage_tokens: int) -> Iterator[ChatMessages]:
    """A prompt, and then ways to go on from it, since the first may reach another replica. None is sent twice."""
    yield (first := [_fresh_turn(passage_tokens)])
    for number in range(_REUSE_TRIES):
        yield [*first, {"role": "assistant", "content": "Noted."}, user(f"Part {number} follows.")]


def _fresh_turn(passage_tokens: int) -> dict[str, str]:
    return user(f"Job {(nonce := new_nonce())}. {passage(passage_tokens, nonce)}")


def _ask(server: Server, messages: ChatMessages, max_tokens: int = FEW_TOKENS) -> Reply:
    return server.ask(messages, max_tokens=max_tokens, log_probs=False)


def _is_taken(request: Callable[[], object]) -> bool:
    """Servers refuse what they lack in many ways, server errors among them. What is left out is reported."""
    try:
        return bool(request())
    except KvspliceError:
        return False


class _Fitter:
    """The few requests that a fit takes.

    `counts` says whether the server's count follows a prompt's length, and `seconds` is its time for a short prompt.
    """

    def __init__(self, server: Server, scenarios: Sequence[str]) -> None:
        self._server, self._scenarios = server, scenarios
        self.counts = self._grows([_fresh_turn(0)])
        self.seconds = min(self._timed([_fresh_turn(0)]) for _ in range(2))

    def passage(self, given: int | None) -> tuple[int, bool, bool | None]:
        """The length of a plain trial's passage, whether it had to be shortened, and whether the server reuses it."""
        length, was_cut = given or DEFAULT_PASSAGE, False
        while not self._takes_whole(length):
            if length <= SHORTEST_PASSAGE:
                raise KvspliceError(
                    "The server cuts or refuses even the shortest prompts, so the secret would never reach the model. "
                    "Give it a larger context."
                )
            length, was_cut = max(length // 2, SHORTEST_PASSAGE), True
        server = self._server
        reused = reuses(server, length)
        # Some servers leave out a count of zero, and give one only for a prompt that fills a block.
        if not was_cut and (reused is False or (reused is None and not given and reuses(server, _LONGEST_PASSAGE))):
            longer = (length * 2**step for step in range(1, 10) if length * 2**step < 2 * _LONGEST_PASSAGE)
            enough = next((tokens for tokens in longer if reuses(server, tokens)), None)
            length, reused = (enough, True) if enough and self._takes_whole(enough) else (length, False)
        return length, was_cut, reused

    def room(self, most: int, least: int) -> int:
        """The greatest length of those tried at which a trial fits whatever its conditions, or else 0."""

        def fits(length: int) -> bool:
            whole = round(length * (1 + _OVERHEAD_SHARE)) + _OVERHEAD_TOKENS
            return _is_taken(lambda: self._grows([_fresh_turn(whole)]) or not self.counts)

        lengths = (max(least, round(most * (2 / 3) ** step)) for step in range(_ROOM_STEPS))
        return next(filter(fits, dict.fromkeys([*lengths, least])), 0)

    def has_replicas(self, passage_tokens: int) -> bool:
        return not all(reuses(self._server, passage_tokens, tries=1) for _ in range(_REPLICA_TRIES))

    def reading_seconds(self, tokens: int) -> float:
        return max(0, self._timed([_fresh_turn(tokens)]) - self.seconds)

    def reuses_by_time(self, tokens: int) -> bool | None:
        first, *later = _going_on(tokens)
        reading = self._timed(first) - self.seconds
        if reading < max(2 * self.seconds, _LEAST_TIMED_SECONDS):
            return None
        return any(self._timed(messages) - self.seconds < reading / 2 for messages in later)

    def tool_choice(self) -> str | None:
        """vLLM without a parser of tool calls takes tools only if it is to call none."""

        def is_taken(choice: str) -> bool:
            draw = Draw(KINDS[0][0], 0, new_nonce(), SHORTEST_PASSAGE, conditions=Conditions(tools="called"))
            requests = SCENARIOS["fresh-conversation"].requests(draw)
            messages, tools = requests.follow_up, requests.follow_up_tools
            return _is_taken(
                lambda: self._server.ask(
                    messages, max_tokens=FEW_TOKENS, tools=tools, tool_choice=choice, log_probs=False
                )
            )

        return next(filter(is_taken, ("auto", "none")), None)

    def streams(self) -> bool:
        messages = [_fresh_turn(0)]
        return _is_taken(lambda: self._server.ask(messages, max_tokens=FEW_TOKENS, log_probs=False, stream=Stream()))

    def rewinds(self) -> bool:
        """Whether the cached tokens follow the point at which a prompt parts from the last, in the middle of a turn."""
        nonce, whole = new_nonce(), max(_REWOUND_TO) + 60
        words = passage(2 * whole, nonce).split()

        def cached(shared: int) -> int:
            text = f"Job {nonce}. {' '.join(words[:shared])} {cut_passage(whole - shared, nonce, 3)}"
            return _ask(self._server, [user(text)]).cached_tokens or 0

        try:
            _, most, fewer, fewest = map(cached, (whole, *_REWOUND_TO))
        except Rejected:
            return False
        return most > fewer > fewest > 0

    def cut_length(self) -> int | None:
        """The length to which the server cuts one long message, if it does."""
        try:
            count = _ask(self._server, [user(FILLER * _LONGEST_PASSAGE)]).prompt_tokens
        except Rejected:
            return None
        return count if count and count < _LONGEST_PASSAGE else None

    def overflow(self, context: int) -> tuple[int, str]:
        """How many fillers all but fill the context, and why the scenario cannot be run, if it cannot."""

        def history(fillers: int) -> Requests:
            return SCENARIOS[OVERFLOW].requests(Draw(KINDS[0][0], 0, new_nonce(), 0, fillers))

        if not self.counts:
            return 0, "it does not count a prompt's tokens"
        empty, padded = (_ask(self._server, history(count).history).prompt_tokens or 0 for count in (0, _PADDING))
        fillers = int((context - _SPARE_TOKENS - empty) / max(1, round((padded - empty) / _PADDING)))
        if fillers < _PADDING:
            return 0, "its context is too short"
        requests = history(fillers)
        try:
            reply = _ask(self._server, requests.history, requests.history_tokens or 1)
        except Rejected:
            return 0, "it refuses a request that would overflow its context"
        overflowed = (reply.prompt_tokens or 0) + (reply.completion_tokens or 0) > context
        return (fillers, "") if overflowed else (0, "its answer did not run past the end of its context")

    def _takes_whole(self, passage_tokens: int) -> bool:
        """As far as can be told. Padding must add to the count, where any kind of cut would take it away again."""
        draw = Draw(KINDS[0][0], 0, new_nonce(), passage_tokens)
        prompts = [chat for name in self._scenarios for chat in SCENARIOS[name].requests(draw)[:2]]
        if not prompts:
            return True
        try:
            return self._grows(max(prompts, key=least_tokens)) or not self.counts
        except Rejected:
            return False

    def _grows(self, messages: ChatMessages) -> bool:
        first = next(index for index, message in enumerate(messages) if message["role"] == "user")
        padded = [*messages[:first], user(FILLER * _PADDING + " " + messages[first]["content"]), *messages[first + 1 :]]
        plain, longer = (_ask(self._server, chat).prompt_tokens or 0 for chat in (messages, padded))
        return plain >= least_tokens(messages) and longer - plain >= _PADDING - 2

    def _timed(self, messages: ChatMessages) -> float:
        started = time.monotonic()
        _ask(self._server, messages)
        return time.monotonic() - started
