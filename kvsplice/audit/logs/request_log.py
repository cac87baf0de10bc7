"""A log's requests in order of time, as runs in which each meets the cache that the one before it left."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kvsplice.audit.logs.formats import Request
from kvsplice.audit.logs.pairing import LoggedRequest, is_next_step, pair_continuations, pair_replacements
from kvsplice.audit.logs.records import LogRecord


class RequestPair(NamedTuple):
    record: LogRecord
    """That of the later request."""
    earlier: Request
    later: Request
    opening: LogRecord
    """The record that began their conversation."""


class _Stream(NamedTuple):
    """Requests of two sessions, users or models are of two conversations."""

    session: str | None
    user: str | None
    model: str | None


class _Read(NamedTuple):
    record: LogRecord
    request: Request | None

    @property
    def stream(self) -> _Stream:
        around = self.record.around
        return _Stream(around.session, around.user, around.model)


class RequestLog:
    """From records in the file's order, each with its request unless it is bad."""

    def __init__(self, records: list[tuple[LogRecord, Request | None]]) -> None:
        self._log = _in_order_of_time([_Read(*record) for record in records])
        self._requests = _paired(self._log)
        self._parted = _parted(self._log, self._requests)
        self._openings: dict[LoggedRequest, LoggedRequest] = {}
        for request in self._requests:
            self._openings[request] = self._openings[request.earlier] if request.earlier else request

    @property
    def conversations(self) -> int:
        return len(set(self._openings.values()))

    def runs(self) -> Iterator[list[RequestPair]]:
        """One for each conversation, and another after a bad request or for a second branch."""
        for first in (one for one in self._requests if not one.earlier or one.earlier.later is not one):
            runs: list[list[RequestPair]] = [[]]
            for request in _onwards_from(first):
                if request in self._parted:
                    runs.append([])
                elif request.earlier:
                    runs[-1].append(self._pair(request.earlier, request))
            yield from filter(None, runs)

    def _pair(self, earlier: LoggedRequest, later: LoggedRequest) -> RequestPair:
        (record, request), previous = self._log[later.place], self._log[earlier.place].request
        assert request
        assert previous
        return RequestPair(record, previous, request, self._log[self._openings[later].place].record)


def _in_order_of_time(log: list[_Read]) -> list[_Read]:
    """A record without a time stays behind the one before it."""
    times = [0.0]
    for read in log:
        times.append(read.record.around.time or times[-1])
    return [read for _, read in sorted(zip(times[1:], log, strict=True), key=lambda timed: timed[0])]


def _paired(log: list[_Read]) -> list[LoggedRequest]:
    requests = [LoggedRequest(place, read.request.prompt.messages) for place, read in enumerate(log) if read.request]
    sessions = [read.stream.session for read in log if read.stream.session]
    # Some proxies make up a session for each request.
    ignored = {"session": None} if len(set(sessions)) == len(sessions) else {}
    streams: dict[_Stream, list[LoggedRequest]] = defaultdict(list)
    wider_streams: dict[_Stream, list[LoggedRequest]] = defaultdict(list)
    for request in requests:
        streams[log[request.place].stream].append(request)
        wider_streams[log[request.place].stream._replace(**ignored)].append(request)
    for of_stream in wider_streams.values():
        pair_continuations(of_stream)
    for stream, of_stream in streams.items():
        pair_replacements(of_stream, in_one_session=stream.session is not None)
    return requests


def _parted(log: list[_Read], requests: list[LoggedRequest]) -> set[LoggedRequest]:
    """The requests that may have met a bad one's cache.

    Each bad record parts at most one pair, so that a gate which counts it has counted all that it cost.
    """
    by_place, parted = {request.place: request for request in requests}, set()
    bad: dict[_Stream | None, list[int]] = defaultdict(list)
    for place, read in enumerate(log):
        if not read.request:
            bad[read.stream if any(read.stream) else None].append(place)
        elif earlier := (request := by_place[place]).earlier:
            between = next(
                (
                    unreadable
                    for unreadable in (bad[read.stream], bad[None])
                    if unreadable and unreadable[-1] > earlier.place
                ),
                None,
            )
            if between and (place - earlier.place == 2 or not is_next_step(earlier, request)):
                between.pop()
                parted.add(request)
    return parted


def _onwards_from(request: LoggedRequest | None) -> Iterator[LoggedRequest]:
    while request:
        yield request
        request = request.later
