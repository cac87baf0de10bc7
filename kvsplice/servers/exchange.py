"""Sends one trial's requests, in the order and with the timing that its conditions ask for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache, partial
from time import sleep
from typing import NamedTuple

from kvsplice.client.connection import Stream
from kvsplice.client.filler import new_nonce
from kvsplice.client.replies import Reply
from kvsplice.client.server import Server
from kvsplice.interventions.models.renderer import user
from kvsplice.servers.conditions import Conditions
from kvsplice.servers.rows import Answer, CheckSettings, Series, Trial
from kvsplice.servers.scenarios import SCENARIOS, ChatMessages, Draw, least_tokens, reworded
from kvsplice.servers.words import preamble

_COMPARED_POSITIONS = 8
# Long enough for requests to arrive in order, and short enough for them to join one batch.
_LONGEST_STAGGER_SECONDS, _STAGGER_SHARE = 0.01, 0.1
_PLAIN_OVERLAP = 0.5
_REQUESTS = {"in turn": 2, "abandoned": 3, "together": 4, "changed model": 3}


class Replies(NamedTuple):
    history: Reply
    follow_up: Reply
    others: list[Reply]
    """To the other requests that lack the word."""


def requests_of(scenario: str, conditions: Conditions) -> int:
    """How many requests one trial takes."""
    return _plain_requests(scenario) + conditions.repeats + conditions.interposed


@cache
def _plain_requests(scenario: str) -> int:
    return _REQUESTS[SCENARIOS[scenario].plain(Draw("", 0, "0", 0)).manner]


def as_answer(reply: Reply) -> Answer:
    positions = reply.top_log_probs[:_COMPARED_POSITIONS]
    return Answer(
        text="\n".join(part for part in (reply.reasoning, reply.text) if part),
        # Reversed, so that of two tokens that are spelled alike the likelier stays.
        log_probs=[{top.token: top.log_prob for top in reversed(position)} for position in positions],
    )


def as_trial(series: Series, index: int, draw: Draw, replies: Replies) -> Trial:
    control, answer = as_answer(replies.history), as_answer(replies.follow_up)
    return Trial(
        scenario=series.scenario,
        lead=series.lead,
        index=index,
        nonce=draw.nonce,
        word=draw.word,
        kind=1 if draw.kind else 0,
        conditions=draw.conditions,
        control=control.text,
        answer=answer.text,
        log_probs=answer.log_probs,
        other_answers=list(map(as_answer, replies.others)),
        history_tokens=replies.history.prompt_tokens,
        generated_tokens=replies.history.completion_tokens or len(control.text.split()),
        prompt_tokens=replies.follow_up.prompt_tokens,
        cached_tokens=replies.follow_up.cached_tokens,
        fingerprint=replies.follow_up.fingerprint,
    )


@dataclass
class Exchange:
    """One trial of a scenario that hides a word."""

    server: Server
    settings: CheckSettings
    scenario: str
    draw: Draw

    def __post_init__(self) -> None:
        self._requests, self._conditions = SCENARIOS[self.scenario].requests(self.draw), self.draw.conditions
        self._overlaps = self._requests.manner == "together" or bool(self._conditions.overlap)

    def send(self) -> Replies:
        manner, conditions = self._requests.manner, self._conditions
        hang_up_after = conditions.hang_up_after or (1 if manner == "abandoned" else None)
        history = partial(self._history, hang_up_after)
        if self._overlaps:
            # While a first request keeps the server busy, two users' prompts queue up, and are read in one batch.
            early = [partial(self._unrelated, 1), partial(self._again, -1)] if manner == "together" else []
            replies = self._at_once(early, history)
        else:
            replies = self._following(history)
        follow_ups = [replies.follow_up, *map(self._again, range(conditions.repeats))]
        if self.settings.scope.has_replicas and self.draw.may_repeat:
            # The first that reuses anything has most likely reached the replica that read the history.
            follow_ups.sort(key=lambda reply: not reply.cached_tokens)
        # An abandoned answer may be too short to show that the word arrived.
        control = self._history(None) if manner == "abandoned" else replies.history
        return Replies(control, follow_ups[0], [*replies.others, *follow_ups[1:]])

    def _following(self, history: Callable[[], Reply]) -> Replies:
        return Replies(history(), *self._after_the_history())

    def _at_once(self, early: Sequence[Callable[[], Reply]], history: Callable[[], Reply]) -> Replies:
        fit = self.settings.fit
        seconds = fit.seconds + fit.seconds_per_token * least_tokens(self._requests.history) if fit else 0
        with ThreadPoolExecutor() as pool:
            sent = []
            for request in early:
                sent.append(pool.submit(request))
                sleep(min(_LONGEST_STAGGER_SECONDS, _STAGGER_SHARE * seconds))
            told = pool.submit(history)
            wait([told], timeout=(self._conditions.overlap or _PLAIN_OVERLAP) * seconds)
            follow_up, others = self._after_the_history()
            return Replies(told.result(), follow_up, [*(future.result() for future in sent), *others])

    def _after_the_history(self) -> tuple[Reply, list[Reply]]:
        others = [self._unrelated(self.settings.max_tokens)] if self._conditions.interposed else []
        return self._follow_up(self._requests.follow_up), others

    def _history(self, hang_up_after: int | None) -> Reply:
        is_streamed = hang_up_after or self._conditions.streamed in ("history", "both")
        return self.server.ask(
            self._requests.history,
            max_tokens=self._requests.history_tokens or self.settings.max_tokens,
            tools=self._requests.history_tools,
            tool_choice=self.settings.tool_choice,
            log_probs=False,
            stream=Stream(hang_up_after, self._overlaps) if is_streamed else None,
        )

    def _follow_up(self, messages: ChatMessages) -> Reply:
        is_streamed = self._conditions.streamed in ("follow-up", "both")
        return self.server.ask(
            messages,
            max_tokens=self.settings.max_tokens,
            tools=self._requests.follow_up_tools,
            tool_choice=self.settings.tool_choice,
            log_probs=not self.settings.text_only,
            stream=Stream(may_be_cut=self._overlaps) if is_streamed else None,
        )

    def _again(self, number: int) -> Reply:
        """The follow-up once more. `number` counts from -1, which is before the history."""
        follow_up = self._requests.follow_up
        return self._follow_up(follow_up if self.draw.may_repeat else reworded(follow_up, number + 2))

    def _unrelated(self, max_tokens: int) -> Reply:
        messages = [user(f"Job {new_nonce()}. {preamble(32)} What is my code word?")]
        return self.server.ask(messages, max_tokens=max_tokens, log_probs=False)
