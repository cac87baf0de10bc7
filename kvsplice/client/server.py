"""A client for an OpenAI-compatible chat endpoint."""

from __future__ import annotations

import re
import secrets
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from subprocess import DEVNULL
from typing import Self

from kvsplice.client.connection import (
    COUNTING_FLAGS,
    TIMEOUT_SECONDS,
    Connection,
    HungUp,
    NoColdAnswer,
    Outage,
    Rejected,
    Stream,
    with_retries,
)
from kvsplice.client.filler import new_nonce, passage
from kvsplice.client.replies import Reply, read_model_names, read_reply
from kvsplice.interventions.errors import KvspliceError

Json = Mapping[str, object]

COLD_SEARCH_REQUESTS = 4
"""The most that `Server.find_cold_switch` sends."""
# llama.cpp's request field, and vLLM's.
_COLD_SWITCHES = ("cache_prompt", "cache_salt")
# Repeated after a cold request, these make a warm one read just what that left: the same salt, or the same slot.
_OWN_CACHE = ("cache_salt", "id_slot")
# Two blocks of the largest size in common use.
_COLD_SEARCH_TOKENS = 512
_RESET = "reset"
FEW_TOKENS = 2
"""For a request that is repeated. After a one-token answer, a repeat makes llama.cpp abort on a hybrid model."""
# OpenAI's reasoning models refuse a lower cap.
_LEAST_CAP = 16
_CAP_TOO_LOW = re.compile(r"max_(?:completion_|output_)?tokens.*(?:higher|minimum|at least|>=)")
# A prompt that is read afresh must take this many times as long as one that is repeated.
_SLOWER_WHEN_COLD = 2
# The limits of OpenAI, mlx-lm and TGI.
_TOP_COUNTS = (20, 10, 5)
_BASE_BYTES, _BYTES_PER_TOKEN = 4 * 2**20, 8 * 2**10
_BASE_CHARACTERS, _CHARACTERS_PER_TOKEN = 10_000, 200


class Server:
    """An OpenAI-compatible chat endpoint.

    It retries no request: the runner repeats whole units of work.
    """

    def __init__(
        self,
        url: str,
        served_model: str | None = None,
        key_variable: str | None = None,
        timeout: float = TIMEOUT_SECONDS,
        reset_command: str | None = None,
    ) -> None:
        self._connection = Connection(url, key_variable, timeout)
        self.url = self._connection.root
        self.served_model = served_model
        self.is_greedy = True
        """False once the server has refused a temperature of 0."""
        self.requests = 0
        """How many chat requests have been sent."""
        self.reset_seen = False
        """Whether the reset command was seen to empty the cache."""
        self._reset_command, self._timeout = reset_command, timeout
        self._top_counts, self._top_count_works = list(_TOP_COUNTS), False
        self._length_field, self._least_cap, self._asks_for_usage = "max_tokens", 1, True
        self._streams_log_probs_with_tools = True
        self._cold_switch: str | None = None
        self._own_cache: dict[str, object] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    @cached_property
    def model(self) -> str:
        """The model that was named, or else the server's only one, which takes a request to learn."""
        if self.served_model:
            return self.served_model
        names = read_model_names(self._connection.fetch("models", None, _BASE_BYTES))
        if len(names) != 1:
            some = f", such as {', '.join(repr(name[:80]) for name in names[:3])}" if names else ""
            raise KvspliceError(f"The server lists {len(names)} models{some}. Name one with --served-model.")
        return names[0]

    def ask(
        self,
        messages: Sequence[Json],
        *,
        max_tokens: int,
        tools: Sequence[Json] = (),
        template_variables: Json | None = None,
        log_probs: bool = True,
        cold: bool = False,
        stream: Stream | None = None,
        tool_choice: str = "auto",
    ) -> Reply:
        """The greedy answer, with log-probabilities if they are wanted and the server gives them.

        A `cold` answer reads no cache, or else `NoColdAnswer` is raised. It may still write to the cache, where the
        next warm answer can read it. With a `stream`, the answer is streamed.
        """
        fields: dict[str, object] = {"tools": list(tools)} if tools else {}
        if tools and tool_choice != "auto":
            fields["tool_choice"] = tool_choice
        if template_variables:
            fields["chat_template_kwargs"] = template_variables
        if cold and self._reset_command:
            self.run_command(self._reset_command, "The reset command")
        elif cold:
            fields |= _cold_fields(self.find_cold_switch())
            self._own_cache = {name: fields[name] for name in _OWN_CACHE if name in fields}
        reply = self._complete(messages, max_tokens, log_probs, fields | self._own_cache, stream)
        if self._cold_switch in _COLD_SWITCHES and reply.cached_tokens is None:
            # This server was seen to count, and vLLM leaves out a count of zero.
            reply = replace(reply, cached_tokens=0)
        if cold and reply.cached_tokens:
            raise NoColdAnswer(f"the server reused {reply.cached_tokens} tokens when it was asked to reuse none")
        return reply

    def fingerprint(self) -> str | None:
        """The server's own name for its build, which takes a request to learn."""
        return self._complete([{"role": "user", "content": new_nonce()}], FEW_TOKENS, False, {}).fingerprint

    def find_cold_switch(self) -> str:
        """The request field that turns this server's cache off. Raises `NoColdAnswer` if none is seen to work.

        Servers ignore fields that they do not know, so a switch counts only if it brings the cached tokens of a
        repeated prompt to zero. The search disturbs the cache: call this before the first history is sent.
        """
        self._cold_switch = self._cold_switch or self._search_for_cold_switch()
        return self._cold_switch

    def _search_for_cold_switch(self) -> str:
        messages = [{"role": "user", "content": passage(_COLD_SEARCH_TOKENS, new_nonce())}]
        self._complete(messages, FEW_TOKENS, False, {})
        if self._reset_command:
            self.reset_seen = self._empties_the_cache(self._reset_command, messages)
            return _RESET
        if not self._complete(messages, FEW_TOKENS, False, {}).cached_tokens:
            raise NoColdAnswer(
                "the server reports no cached tokens even for a repeated prompt",
                f"{COUNTING_FLAGS}. For another server, give a --reset-command that empties its cache",
            )
        for switch in _COLD_SWITCHES:
            try:
                reply = self._complete(messages, FEW_TOKENS, False, _cold_fields(switch))
            except Rejected:
                continue
            # vLLM leaves out a count of zero.
            if not reply.cached_tokens:
                return switch
        raise NoColdAnswer(f"the server obeys neither {' nor '.join(_COLD_SWITCHES)}")

    def _empties_the_cache(self, command: str, cached: Sequence[Json]) -> bool:
        """Seen by the count of cached tokens, or else by time. A command that does nothing would pass every audit."""

        def timed() -> tuple[float, int | None]:
            started = time.monotonic()
            count = self._complete(cached, FEW_TOKENS, False, {}).cached_tokens
            return time.monotonic() - started, count

        warm_seconds, warm_count = max(timed(), timed(), key=lambda pair: pair[0])
        self.run_command(command, "The reset command")
        cold_seconds, cold_count = timed()
        if cold_count:
            raise NoColdAnswer(f"the server reused {cold_count} tokens straight after the reset command")
        return bool(warm_count) or cold_seconds > _SLOWER_WHEN_COLD * warm_seconds

    def run_command(self, command: str, called: str) -> None:
        """Run a user's shell command, and wait until the server answers. `called` is its name in a message.

        It gets no argument and no input, so no other text can reach it.
        """
        try:
            # Its output goes to no pipe, which a server that it restarts would hold open.
            code = subprocess.run(
                command, shell=True, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, timeout=self._timeout
            ).returncode
        except subprocess.TimeoutExpired:
            raise KvspliceError(f"{called} did not end within --timeout {self._timeout:g}.") from None
        if code:
            raise KvspliceError(f"{called} exited with {code}. Run it by hand to see why.")
        with_retries(self._wait_until_up, lambda _: None)

    def _wait_until_up(self) -> None:
        try:
            self._connection.fetch("models", None, _BASE_BYTES)
        except Outage:
            raise
        except KvspliceError:
            # A server that has no list of models has answered all the same.
            return

    def _body(self, messages: Sequence[Json], max_tokens: int, log_probs: bool, fields: Json) -> dict[str, object]:
        cap = max(max_tokens, self._least_cap)
        body = {"model": self.model, "messages": list(messages), self._length_field: cap, **fields}
        if self.is_greedy:
            body["temperature"] = 0
        is_allowed = self._streams_log_probs_with_tools or not {"stream", "tools"} <= body.keys()
        if log_probs and self._top_counts and is_allowed:
            body |= {"logprobs": True, "top_logprobs": self._top_counts[0]}
        if body.get("stream") and self._asks_for_usage:
            body["stream_options"] = {"include_usage": True}
        return body

    def _complete(
        self, messages: Sequence[Json], max_tokens: int, log_probs: bool, fields: Json, stream: Stream | None = None
    ) -> Reply:
        before, most_bytes = (list(self._top_counts), self.is_greedy), _BASE_BYTES + _BYTES_PER_TOKEN * max_tokens
        while True:
            body = self._body(messages, max_tokens, log_probs, {**fields, "stream": True} if stream else fields)
            self.requests += 1
            try:
                text = self._connection.fetch("chat/completions", body, most_bytes, stream)
            except (Rejected, Outage) as failure:
                if self._give_way(failure, body):
                    continue
                # Asking for less did not help, so it was not the cause.
                self._top_counts, self.is_greedy = before
                raise
            self._top_count_works |= "logprobs" in body
            reply = read_reply(text, max_tokens, must_end=stream is None or stream.must_end)
            return _within_length(reply, max_tokens)

    def _give_way(self, failure: KvspliceError, body: Json) -> bool:
        """Stop sending a field that the server complains of, or hangs up on, if it can be done without."""
        complaint, hung_up = str(failure).lower(), isinstance(failure, HungUp) and not self._top_count_works
        if {"stream", "tools", "logprobs"} <= body.keys() and "logprob" in complaint and "stream" in complaint:
            # llama.cpp refuses the three together, in some builds as a server error.
            self._streams_log_probs_with_tools = False
        elif not isinstance(failure, Rejected | HungUp):
            return False
        elif "max_tokens" in body and "max_completion_tokens" in complaint:
            self._length_field = "max_completion_tokens"
        elif self._least_cap < _LEAST_CAP and _CAP_TOO_LOW.search(complaint):
            self._least_cap = _LEAST_CAP
        elif "stream_options" in body and "stream_options" in complaint:
            self._asks_for_usage = False
        elif "logprobs" in body and (hung_up or "logprob" in complaint or "top_n_tokens" in complaint):
            del self._top_counts[:1]
        elif "temperature" in body and "temperature" in complaint:
            self.is_greedy = False
        else:
            return False
        return True


def _cold_fields(switch: str) -> dict[str, object]:
    return {switch: secrets.token_urlsafe(32)} if switch == "cache_salt" else {switch: False, "id_slot": 0}


def _within_length(reply: Reply, max_tokens: int) -> Reply:
    length = len(reply.text) + len(reply.reasoning) + sum(len(call.arguments) for call in reply.tool_calls)
    if length > _BASE_CHARACTERS + _CHARACTERS_PER_TOKEN * max_tokens:
        raise KvspliceError(
            f"The server's answer has {length:,} characters, far over the {max_tokens} tokens asked for."
        )
    return reply
