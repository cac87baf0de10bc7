"""Talks to an NDIF server: with deadlines, with retries, and without ever showing the key."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import tenacity
import websocket
from kvsplice.interventions.backends.ndif.errors import (
    KEY_REMEDY,
    Interrupted,
    StartFailed,
    http_failure,
    job_failure,
    one_line,
)
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.private import post_request
from nnsight import CONFIG
from nnsight.intervention.backends import remote as nnsight_remote
from nnsight.schema.request import RequestModel
from nnsight.schema.response import Status

T = TypeVar("T")

BACKOFF = tenacity.wait_exponential(max=30) + tenacity.wait_random(0, 1)
RETRY_SECONDS = 15 * 60
START_ATTEMPTS = 3
# A socket that is quiet for this long is pinged, and given as long again to answer.
PING_SECONDS = 45.0
# A live socket with no news of the job. The public service lets the job ahead of ours run an hour.
NO_NEWS_SECONDS = 2 * 3600.0
_HTTP_TIMEOUT = httpx.Timeout(90, connect=10)


class Service:
    """An NDIF server. `address` is the host without credentials, which is safe to show and to store."""

    def __init__(self, host: str | None) -> None:
        self._host = (host or os.environ.get("NDIF_HOST") or CONFIG.API.HOST).strip().rstrip("/")
        self._key = (os.environ.get("NDIF_API_KEY") or CONFIG.API.APIKEY or "").strip()
        self.address = _without_credentials(self._host)
        if not (self._key.isascii() and self._key.isprintable()):
            raise KvspliceError(f"The API key holds characters that no key has. {KEY_REMEDY}")
        self._headers = {"ndif-api-key": self._key} if self._key else {}

    def get(self, path: str) -> dict[str, Any]:
        """One of the server's JSON pages. It is not retried: a wrong host should fail at once."""

        def fetch() -> dict[str, Any]:
            page = httpx.get(self._host + path, headers=self._headers, timeout=_HTTP_TIMEOUT).raise_for_status().json()
            if not isinstance(page, dict):
                raise ValueError(path)
            return page

        try:
            return self._translated(fetch)
        except Interrupted as error:
            raise KvspliceError(
                f"The NDIF server at {self.address} is not answering ({error}). "
                "Check --host or NDIF_HOST, or try again later."
            ) from None

    def run(self, model_key: str, env: dict[str, Any], payload: bytes, on_status: Callable[[str], None]) -> Any:
        """What a compressed nnsight payload saves. Jobs have no side effects, so a lost one is sent again."""
        failures: list[tuple[float, BaseException | None]] = []

        def hopeless(state: tenacity.RetryCallState) -> bool:
            # The deadline runs from the first failure: time spent in a queue before it is no outage.
            failures.append((time.monotonic(), state.outcome.exception() if state.outcome else None))
            starts = sum(isinstance(error, StartFailed) for _, error in failures)
            return starts >= START_ATTEMPTS or failures[-1][0] - failures[0][0] > RETRY_SECONDS

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Interrupted),
            wait=BACKOFF,
            stop=hopeless,
            before_sleep=lambda _: on_status(f"retrying: {failures[-1][1]}"),
            reraise=True,
        )
        try:
            return retrying(self._translated, lambda: self._attempt(model_key, env, payload, on_status))
        except StartFailed:
            raise
        except Interrupted as error:
            raise KvspliceError(
                f"Gave up on {self.address} after {len(failures)} attempts: {error}. "
                "Run the same command later to resume."
            ) from None

    def _attempt(self, model_key: str, env: dict[str, Any], payload: bytes, on_status: Callable[[str], None]) -> Any:
        client = nnsight_remote.RemoteBackend(model_key, host=self._host, api_key=self._key)
        # nnsight prints to stdout, and turns verbose by itself when it sees -v among the arguments.
        client.verbose = client.display.enabled = False
        client.compress = True
        socket = websocket.create_connection(f"{client.ws_host}/subscribe", PING_SECONDS, header=self._headers)
        try:
            session = json.loads(_next_message(socket))["session_id"]
            request = RequestModel(model_key=model_key, session_id=session, compress=True, env=env)
            response, shown = post_request(client, request, payload), None
            while response.status != Status.COMPLETED:
                if response.status == Status.ERROR:
                    raise job_failure(self._redacted(response.description))
                state = "running" if response.status == Status.RUNNING else "queued"
                if response.status != Status.LOG and state != shown:
                    on_status(shown := state)
                response = client.parse(_next_message(socket))
        finally:
            socket.close(timeout=0)
            socket.shutdown()
        return client.download_result(response.data)

    def _translated(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except nnsight_remote.RemoteError as error:
            failure = self._failure(error.__cause__ or error)
        except (httpx.HTTPError, websocket.WebSocketException, OSError) as error:
            failure = self._failure(error)
        except (ValueError, KeyError):
            failure = KvspliceError(f"{self.address} does not answer like an NDIF API. Check --host or NDIF_HOST.")
        # Outside the handlers, so that the original, which can quote the key, is not chained.
        raise failure

    def _failure(self, error: BaseException) -> KvspliceError:
        if isinstance(error, httpx.HTTPStatusError):
            return http_failure(error.response.status_code, self._redacted(_detail(error.response)))
        if isinstance(error, websocket.WebSocketBadStatusException):
            return http_failure(error.status_code, "no websocket")
        return Interrupted(one_line(self._redacted(str(error))).rstrip(".") or type(error).__name__)

    def _redacted(self, text: str) -> str:
        text = text.replace(self._host, self.address)
        return text.replace(self._key, "[key]") if self._key else text


def _next_message(socket: websocket.WebSocket) -> str | bytes:
    deadline, pinged = time.monotonic() + NO_NEWS_SECONDS, False
    while time.monotonic() < deadline:
        try:
            kind, data = socket.recv_data(control_frame=True)
        except websocket.WebSocketTimeoutException:
            if pinged:
                raise Interrupted("the connection went silent") from None
            socket.ping()
            pinged = True
            continue
        pinged = False
        if kind == websocket.ABNF.OPCODE_CLOSE:
            raise Interrupted("the server closed the connection")
        if kind in (websocket.ABNF.OPCODE_TEXT, websocket.ABNF.OPCODE_BINARY):
            return data.decode() if kind == websocket.ABNF.OPCODE_TEXT else bytes(data)
    raise Interrupted("the server sent no news of the job")


def _detail(response: httpx.Response) -> str:
    try:
        return str(response.json()["detail"])
    except (ValueError, LookupError, TypeError, httpx.ResponseNotRead):
        return response.reason_phrase


def _without_credentials(host: str) -> str:
    try:
        parts = urlsplit(host)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and httpx.URL(host)
    except (ValueError, httpx.InvalidURL):
        valid = False
    if not valid or parts.query or parts.fragment:
        # It is not quoted, since a key pasted in the wrong place would be shown.
        raise KvspliceError("The NDIF host is not a URL like https://HOST[:PORT]. Check --host or NDIF_HOST.")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
