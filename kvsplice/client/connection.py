"""HTTP to one server: its failures, retries after them, and its key kept out of everything that comes back."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from time import sleep
from typing import TypeVar
from urllib.parse import quote

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from kvsplice.interventions.errors import KvspliceError, first_line

# Not OPENAI_API_KEY, which would send one service's key to whichever server is named.
KEY_VARIABLE = "KVSPLICE_SERVER_KEY"
TIMEOUT_SECONDS = 300
COUNTING_FLAGS = "vLLM counts them with --enable-prompt-tokens-details, and SGLang with --enable-cache-report"
# Anything shorter is a placeholder such as EMPTY, and blanking it out of answers would change them.
_SHORTEST_SECRET = 8
_QUOTED_CHARACTERS = 200
_REJECTIONS = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY, HTTPStatus.NOT_IMPLEMENTED)
# llama.cpp says so of an answer that is not valid UTF-8, or that does not fit its template's format.
_UNPARSED = re.compile("Failed to parse input|does not match the expected .*format")
_STREAMED_TOKEN = re.compile(rb'(?m)^data:.*"(?:content|reasoning|reasoning_content)": ?"[^"].*\n')
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
Result = TypeVar("Result")
ATTEMPTS = 8
_BACKOFF = wait_exponential(max=60)
_LONGEST_WAIT_SECONDS = 300


@dataclass(frozen=True)
class Stream:
    """How a streamed answer is read."""

    hang_up_after: int | None = None
    """The number of tokens after which the client hangs up."""
    may_be_cut: bool = False
    """Whether the server may break it off, as some do when another request comes."""

    @property
    def must_end(self) -> bool:
        return not (self.hang_up_after or self.may_be_cut)


class Outage(KvspliceError):
    """A rate limit, a timeout or a server error, which may pass. `retry_after` is the wait asked for, in seconds."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class HungUp(Outage):
    """The server closed the connection without a reply, as some do on a field that they cannot take."""


class Unparsed(Outage):
    """The server read the prompt, and then failed on its own model's answer. Only another prompt can fare better."""


class Rejected(KvspliceError):
    """The server will not take this request as it stands."""


class NoColdAnswer(KvspliceError):
    """The server cannot be shown to answer without its cache."""

    def __init__(self, reason: str, remedy: str = "Give a --reset-command that empties its cache") -> None:
        super().__init__(f"No cold answer can be had: {reason}. {remedy}. `kvsplice check-server` needs none.")


def api_root(url: str) -> str:
    """The URL under which `models` and `chat/completions` lie. No message repeats `url`, which may hold a key."""
    try:
        parsed = httpx.URL(url.strip())
    except (httpx.InvalidURL, ValueError):
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or not 0 <= (parsed.port or 0) < 2**16:
        raise KvspliceError("The server's URL must look like http://localhost:8080 or https://example.com/v1.")
    if parsed.userinfo or parsed.query or parsed.fragment:
        raise KvspliceError(f"The server's URL may hold no password, query or fragment. Put a key in {KEY_VARIABLE}.")
    path = parsed.path.rstrip("/").removesuffix("/chat/completions") if parsed.path.strip("/") else "/v1"
    return str(parsed.copy_with(path=path or "/", query=None, fragment=None)).rstrip("/")


def read_key(variable: str | None) -> str:
    """The key, or nothing if no variable is named and the usual one is unset."""
    key = os.environ.get(variable or KEY_VARIABLE, "").strip()
    if variable and not key:
        # The name is not repeated, in case the key itself was given in its place.
        raise KvspliceError("--key-variable takes the name of an environment variable, and the one named is not set.")
    if not re.fullmatch("[ -~]*", key):
        raise KvspliceError("The server's key holds a line break or a character outside ASCII.")
    return key


class Connection:
    """An HTTP connection to one server. It sends nothing until `fetch` is called, and never follows a redirect."""

    def __init__(self, url: str, key_variable: str | None = None, timeout: float = TIMEOUT_SECONDS) -> None:
        self.root = api_root(url)
        self._key = read_key(key_variable)
        self._timeout = timeout
        self._has_answered = False
        # Uncompressed, so that the limit on a reply's size is a limit on memory.
        headers = {"Accept-Encoding": "identity"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        use_proxy = httpx.URL(self.root).host not in ("localhost", "127.0.0.1", "::1")
        self._client = httpx.Client(headers=headers, timeout=timeout, follow_redirects=False, trust_env=use_proxy)

    def close(self) -> None:
        self._client.close()

    def fetch(self, path: str, body: Mapping[str, object] | None, max_bytes: int, stream: Stream | None = None) -> str:
        """POST `body`, or GET if there is none, and return the text of a successful reply, streamed or not."""
        url = f"{self.root}/{path}"
        try:
            with self._client.stream("GET" if body is None else "POST", url, json=body) as response:
                self._has_answered = True
                text = self._read(response, max_bytes, stream if response.is_success else None)
        except httpx.TransportError as error:
            message = f"No reply from {url}: {self._quote(first_line(error))}."
            # A server that has never been reached is more likely mistyped than down.
            never_reached = not self._has_answered and isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            hung_up = isinstance(error, httpx.RemoteProtocolError | httpx.ReadError)
            raise (KvspliceError if never_reached else HungUp if hung_up else Outage)(message) from None
        if not response.is_success:
            raise self._failure(url, response, text)
        if not text.strip():
            raise KvspliceError(f"The reply from {url} is empty.")
        return self._without_key(text) if len(self._key) >= _SHORTEST_SECRET else text

    def _read(self, response: httpx.Response, max_bytes: int, stream: Stream | None) -> str:
        content, deadline = bytearray(), time.monotonic() + self._timeout
        hang_up_after = stream and stream.hang_up_after
        try:
            for chunk in response.iter_raw():
                content += chunk
                if len(content) > max_bytes:
                    raise KvspliceError(f"The reply from {response.url} is over the limit of {max_bytes:,} bytes.")
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("timed out")
                if hang_up_after and len(_STREAMED_TOKEN.findall(content)) >= hang_up_after:
                    return _whole_lines(content)
        except (httpx.RemoteProtocolError, httpx.ReadError):
            if stream and stream.may_be_cut:
                return _whole_lines(content)
            raise
        return content.decode("utf-8-sig", errors="replace")

    def _failure(self, url: str, response: httpx.Response, text: str) -> KvspliceError:
        status = response.status_code
        answered = f"{url} answered with status {status}"
        if 300 <= status < 400:
            return KvspliceError(f"{answered}, a redirect. None is followed, so give the final URL.")
        if status == HTTPStatus.FORBIDDEN and "logprob" in text.lower():
            return Rejected(f"{answered}: it gives no logprobs.")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            # These bodies often quote part of the key, which no search for the whole would find.
            advice = "It refused the key." if self._key else f"Put its key in {KEY_VARIABLE}."
            return KvspliceError(f"{answered}. {advice}")
        message = f"{answered}: {self._quote(text) or 'no reason given'}."
        if status in _REJECTIONS:
            return Rejected(message)
        if status >= 500 and _UNPARSED.search(text):
            return Unparsed(message)
        if status in _PASSING or status >= 500:
            wait = response.headers.get("Retry-After", "")
            return Outage(message, float(wait) if wait.isdecimal() else 0)
        return KvspliceError(message)

    def _quote(self, text: str) -> str:
        """The key goes before the text is cut, or its first part could remain."""
        line = " ".join(self._without_key(text).split()).rstrip(".")
        return line if len(line) <= _QUOTED_CHARACTERS else f"{line[:_QUOTED_CHARACTERS]}…"

    def _without_key(self, text: str) -> str:
        if not self._key:
            return text
        in_json = json.dumps(self._key)[1:-1]
        for spelling in (in_json.replace("/", r"\/"), in_json, quote(self._key, safe=""), quote(self._key), self._key):
            text = text.replace(spelling, "[key]")
        return text


def _whole_lines(content: bytearray) -> str:
    """A stream that was cut short, up to its last line break. The comment marks it as a stream even if it is empty."""
    return ":\n" + content.rpartition(b"\n")[0].decode("utf-8-sig", errors="replace")


def with_retries(work: Callable[[], Result], tell: Callable[[str], None]) -> Result:
    """`work`, tried again after each outage with a growing wait, of which `tell` is told."""

    def pause(seconds: float) -> None:
        tell(f"retrying in {seconds:.0f} s, since the server is busy or down")
        sleep(seconds)

    retrying = Retrying(
        retry=retry_if_exception_type(Outage), stop=stop_after_attempt(ATTEMPTS), wait=_wait, sleep=pause, reraise=True
    )
    try:
        return retrying(work)
    except Outage as outage:
        raise KvspliceError(f"Gave up after {ATTEMPTS} attempts. {outage}") from None


def _wait(state: RetryCallState) -> float:
    outage = state.outcome.exception() if state.outcome else None
    if isinstance(outage, Unparsed):
        return 0
    asked = outage.retry_after if isinstance(outage, Outage) else 0
    return max(_BACKOFF(state), min(asked, _LONGEST_WAIT_SECONDS))
