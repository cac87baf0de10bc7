"""Finds the conversations in a log of events, or under a key of a larger record."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from kvsplice.audit.messages import Json
from kvsplice.audit.reading.entries import Entry
from kvsplice.audit.reading.formats import is_item
from kvsplice.audit.reading.requests import holds_messages

WRAPPERS = ("request", "body", "params")
_EVENT_KEYS = ("message", "payload", "item")
_SESSION_KEYS = ("sessionId", "session_id", "conversation_id", "thread_id")


def conversations(entries: Iterable[Entry]) -> Iterator[Entry]:
    """The entries, with each list under a key taken apart. Events come last, as one entry for each session."""
    sessions: dict[str, Entry] = {}
    for entry in entries:
        record = entry.value
        if not isinstance(record, dict) or any(map(holds_messages, [record, *map(record.get, WRAPPERS)])):
            yield entry
        elif (item := next(filter(is_item, [*map(record.get, _EVENT_KEYS), record]), None)) is not None:
            # A subagent's turns are logged among the main ones, but are a conversation of their own.
            name = str([record.get(key) for key in (*_SESSION_KEYS, "agentId")] + [bool(record.get("isSidechain"))])
            _add(sessions.setdefault(name, Entry(entry.line, {"messages": []})).value["messages"], item)
        elif inner := [
            one for value in record.values() if isinstance(value, list) for one in filter(holds_messages, value)
        ]:
            yield from (replace(entry, value=one) for one in inner)
        else:
            yield entry
    yield from sessions.values()


def _add(items: list[Json], item: Any) -> None:
    """A streamed reply is logged as several events under one id, each with some of its blocks."""
    last = items[-1] if items else {}
    in_blocks = isinstance(last.get("content"), list) and isinstance(item.get("content"), list)
    if in_blocks and item.get("id") and item["id"] == last.get("id"):
        items[-1] = {**last, "content": [*last["content"], *item["content"]]}
    else:
        items.append(item)
