"""A client for an OpenAI-compatible chat endpoint."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

from kvsplice.interventions.errors import KvspliceError
from kvsplice.servers.connection import TIMEOUT_SECONDS, Connection, NoColdAnswer, Rejected
from kvsplice.servers.replies import Reply, read_model_names, read_reply
from kvsplice.servers.scenarios import new_nonce, passage

Json = Mapping[str, object]

COLD_SEARCH_REQUESTS = 4
"""The most that `Server.find_cold_switch` sends."""
# llama.cpp's request field, and vLLM's.
_COLD_SWITCHES = ("cache_prompt", "cache_salt")
# Two blocks of the largest size in common use.
_COLD_SEARCH_TOKENS = 512
# OpenAI's limit, then a common lower one.
_TOP_COUNTS = (20, 5)
_BASE_BYTES, _BYTES_PER_TOKEN = 4 * 2**20, 8 * 2**10
_BASE_CHARACTERS, _CHARACTERS_PER_TOKEN = 10_000, 200


class Server:
    """An OpenAI-compatible chat endpoint.

    It sends one request at a time, and retries none: the runner repeats whole units of work.
    """

    def __init__(
        self,
        url: str,
        served_model: str | None = None,
        key_variable: str | None = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        self._connection = Connection(url, key_variable, timeout)
        self.url = self._connection.root
        self.served_model = served_model
        self._top_counts = list(_TOP_COUNTS)
        self._length_field = "max_tokens"
        self._cold_switch: str | None = None
        self._salt: dict[str, object] = {}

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
    ) -> Reply:
        """The greedy answer, with log-probabilities if they are wanted and the server gives them.

        A `cold` answer reads no cache, or else `NoColdAnswer` is raised. It may still write to the cache, where the
        next warm answer can read it.
        """
        fields: dict[str, object] = {"tools": list(tools)} if tools else {}
        if template_variables:
            fields["chat_template_kwargs"] = template_variables
        if cold:
            fields |= _cold_fields(self.find_cold_switch())
            # What was cached under a salt is read only under the same salt.
            self._salt = {"cache_salt": fields["cache_salt"]} if "cache_salt" in fields else {}
        reply = self._complete(messages, max_tokens, log_probs, fields | self._salt)
        if cold and reply.cached_tokens:
            raise NoColdAnswer(f"the server reused {reply.cached_tokens} tokens when it was asked to reuse none")
        return reply

    def find_cold_switch(self) -> str:
        """The request field that turns this server's cache off. Raises `NoColdAnswer` if none is seen to work.

        Servers ignore fields that they do not know, so a switch counts only if it brings the cached tokens of a
        repeated prompt to zero. The search disturbs the cache: call this before the first history is sent.
        """
        self._cold_switch = self._cold_switch or self._search_for_cold_switch()
        return self._cold_switch

    def _search_for_cold_switch(self) -> str:
        messages = [{"role": "user", "content": passage(_COLD_SEARCH_TOKENS, new_nonce())}]
        self._complete(messages, 1, False, {})
        if not self._complete(messages, 1, False, {}).cached_tokens:
            raise NoColdAnswer("the server reports no cached tokens even for a repeated prompt, so none can be checked")
        for switch in _COLD_SWITCHES:
            try:
                reply = self._complete(messages, 1, False, _cold_fields(switch))
            except Rejected:
                continue
            # vLLM leaves out a count of zero.
            if not reply.cached_tokens:
                return switch
        raise NoColdAnswer(f"the server obeys neither {' nor '.join(_COLD_SWITCHES)}")

    def _complete(self, messages: Sequence[Json], max_tokens: int, log_probs: bool, fields: Json) -> Reply:
        while True:
            body = {"model": self.model, "messages": list(messages), "temperature": 0, **fields}
            body[self._length_field] = max_tokens
            if log_probs and self._top_counts:
                body |= {"logprobs": True, "top_logprobs": self._top_counts[0]}
            try:
                text = self._connection.fetch("chat/completions", body, _BASE_BYTES + _BYTES_PER_TOKEN * max_tokens)
            except Rejected as rejection:
                if self._give_way(str(rejection), body):
                    continue
                raise
            return _within_length(read_reply(text), max_tokens)

    def _give_way(self, complaint: str, body: Json) -> bool:
        """Stop sending a field that the server names in its complaint, if it can be done without."""
        if "max_tokens" in body and "max_completion_tokens" in complaint:
            self._length_field = "max_completion_tokens"
        elif "logprobs" in body and "logprob" in complaint.lower():
            del self._top_counts[0]
        else:
            return False
        return True


def _cold_fields(switch: str) -> dict[str, object]:
    return {switch: secrets.token_urlsafe(32) if switch == "cache_salt" else False}


def _within_length(reply: Reply, max_tokens: int) -> Reply:
    length = len(reply.text) + len(reply.reasoning) + sum(len(call.arguments) for call in reply.tool_calls)
    if length > _BASE_CHARACTERS + _CHARACTERS_PER_TOKEN * max_tokens:
        raise KvspliceError(
            f"The server's answer has {length:,} characters, far over the {max_tokens} tokens asked for."
        )
    return reply
