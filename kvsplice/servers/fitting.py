"""Before any trial: does the server cut our prompts, do they reach its cache, and does its context overflow?"""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import Field

from kvsplice.client.connection import Rejected
from kvsplice.client.filler import new_nonce, passage
from kvsplice.client.replies import Reply
from kvsplice.client.server import FEW_TOKENS, Server
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.renderer import user
from kvsplice.servers.scenarios import FILLER, OVERFLOW, SCENARIOS, ChatMessages, Draw, Requests
from kvsplice.servers.words import KINDS
from kvsplice.store.server import Frozen

DEFAULT_PASSAGE = 256
FITTING_REQUESTS = 40
"""A fit sends no more."""
_SHORTEST_PASSAGE = 16
# Two blocks of the largest size that a server is known to cache in.
_LONGEST_PASSAGE = 4200
_PADDING = 24
# What an overflowing history leaves free, for the lengths of its word and its nonce.
_SPARE_TOKENS = 12


class Fit(Frozen):
    """How a check was fitted to its server."""

    passage_tokens: int
    """The length that the trials use."""
    counted: bool
    """Whether the server's counts of tokens show that it takes prompts of that length whole."""
    reuses: bool | None
    """Whether it reuses a repeated prompt of that length. None if it does not say."""
    context_tokens: int | None = None
    fillers: int = 0
    left_out: dict[str, str] = Field(default_factory=dict)
    """By scenario, why it cannot be put to this server."""


def fit_to(server: Server, scenarios: Sequence[str], passage_tokens: int | None, context_tokens: int | None) -> Fit:
    """A `passage_tokens` that the user gave grows only if the server says that it is too short."""
    fitter = _Fitter(server, [name for name in scenarios if name != OVERFLOW])
    length, was_cut = passage_tokens or DEFAULT_PASSAGE, False
    while not fitter.takes_whole(length):
        if length <= _SHORTEST_PASSAGE:
            raise KvspliceError(
                "The server cuts or refuses even the shortest prompts, so the secret would never reach the model. "
                "Give it a larger context."
            )
        length, was_cut = max(length // 2, _SHORTEST_PASSAGE), True
    reuses = fitter.reuses(length)
    # Some servers leave out a count of zero, and give one only for a prompt that fills a block.
    if not was_cut and (reuses is False or (reuses is None and not passage_tokens and fitter.reuses(_LONGEST_PASSAGE))):
        longer = (length * 2**step for step in range(1, 10) if length * 2**step < 2 * _LONGEST_PASSAGE)
        enough = next(filter(fitter.reuses, longer), None)
        length, reuses = (enough, True) if enough and fitter.takes_whole(enough) else (length, False)
    fit = Fit(passage_tokens=length, counted=fitter.counts, reuses=reuses)
    if OVERFLOW not in scenarios:
        return fit
    context = context_tokens or (fitter.cut_length() if was_cut else None)
    fillers, obstacle = (
        fitter.overflow(context) if context else (0, "its context's size is unknown: give --context-tokens")
    )
    left_out = {OVERFLOW: obstacle} if obstacle else {}
    return fit.model_copy(update={"context_tokens": context, "fillers": fillers, "left_out": left_out})


class _Fitter:
    """The few requests that a fit takes. `counts` says whether the server's count follows a prompt's length."""

    def __init__(self, server: Server, scenarios: Sequence[str]) -> None:
        self._server, self._scenarios = server, scenarios
        self.counts = self._grows([user("Hello.")])

    def takes_whole(self, passage_tokens: int) -> bool:
        """As far as can be told. Padding must add to the count, where any kind of cut would take it away again."""
        draw = Draw(KINDS[0][0], 0, new_nonce(), passage_tokens)
        prompts = [chat for name in self._scenarios for chat in SCENARIOS[name](draw)[:2]]
        if not prompts:
            return True
        try:
            return self._grows(max(prompts, key=least_tokens)) or not self.counts
        except Rejected:
            return False

    def reuses(self, passage_tokens: int) -> bool | None:
        messages = [user(f"Job {(nonce := new_nonce())}. {passage(passage_tokens, nonce)}")]
        try:
            _, again = (self._ask(messages).cached_tokens for _ in range(2))
        except Rejected:
            return None
        return None if again is None else 2 * again >= passage_tokens

    def cut_length(self) -> int | None:
        """The length to which the server cuts one long message, if it does."""
        try:
            count = self._ask([user(FILLER * _LONGEST_PASSAGE)]).prompt_tokens
        except Rejected:
            return None
        return count if count and count < _LONGEST_PASSAGE else None

    def overflow(self, context: int) -> tuple[int, str]:
        """How many fillers all but fill the context, and why the scenario cannot be run, if it cannot."""

        def history(fillers: int) -> Requests:
            return SCENARIOS[OVERFLOW](Draw(KINDS[0][0], 0, new_nonce(), 0, fillers))

        if not self.counts:
            return 0, "it does not count a prompt's tokens"
        empty, padded = (self._ask(history(count).history).prompt_tokens or 0 for count in (0, _PADDING))
        fillers = int((context - _SPARE_TOKENS - empty) / max(1, round((padded - empty) / _PADDING)))
        if fillers < _PADDING:
            return 0, "its context is too short"
        requests = history(fillers)
        try:
            reply = self._ask(requests.history, requests.history_tokens or 1)
        except Rejected:
            return 0, "it refuses a request that would overflow its context"
        overflowed = (reply.prompt_tokens or 0) + (reply.completion_tokens or 0) > context
        return (fillers, "") if overflowed else (0, "its answer did not run past the end of its context")

    def _grows(self, messages: ChatMessages) -> bool:
        first = next(index for index, message in enumerate(messages) if message["role"] == "user")
        padded = [*messages[:first], user(FILLER * _PADDING + " " + messages[first]["content"]), *messages[first + 1 :]]
        plain, longer = (self._ask(chat).prompt_tokens or 0 for chat in (messages, padded))
        return plain >= least_tokens(messages) and longer - plain >= _PADDING - 2

    def _ask(self, messages: ChatMessages, max_tokens: int = FEW_TOKENS) -> Reply:
        return self._server.ask(messages, max_tokens=max_tokens, log_probs=False)


def least_tokens(messages: ChatMessages) -> int:
    """Every tokenizer gives a word at least one token."""
    return sum(len(message["content"].split()) for message in messages)
