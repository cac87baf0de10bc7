"""The entries of a JSON or JSON Lines file, each with its line, and with events gathered into conversations."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvsplice.interventions.errors import KvspliceError
from kvsplice.transcripts.formats import holds_messages, is_item, is_message
from kvsplice.transcripts.messages import Json

# A bracket alone on its line, before which stand at most a Markdown fence and comments.
_DOCUMENT = re.compile(r"(?:\s*+(?:```|#|//).*+)*+\s*+(?:\[\{?|\{)[^\S\n]*+(?:\n|\Z)")
_SEPARATOR = re.compile(r"\s*,?\s*")

WRAPPERS = ("request", "body", "params")
_EVENT_KEYS = ("message", "payload", "item")
_SESSION_KEYS = ("sessionId", "session_id", "conversation_id", "thread_id")


@dataclass(frozen=True)
class LogEntry:
    line: int
    value: Any = None
    fault: str = ""
    """Why the line could not be read, if it could not."""


def read_entries(text: str, path: Path) -> Iterator[LogEntry]:
    """One entry for each line, or for each element of a JSON array. A bare list of messages is one entry."""
    start = len(text) - len(text.lstrip())
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        # One broken document would otherwise be listed as a fault on each of its lines.
        if _DOCUMENT.match(text):
            raise KvspliceError(f"{path}, line {getattr(error, 'lineno', 1)}: {_cause(error)}.") from None
        return _lines(text)
    if isinstance(document, list) and not any(map(is_message, document)):
        return _elements(text, start + 1)
    return iter([LogEntry(text.count("\n", 0, start) + 1, document)])


def _lines(text: str) -> Iterator[LogEntry]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield LogEntry(number, json.loads(line))
            except (ValueError, RecursionError) as error:
                yield LogEntry(number, fault=_cause(error))


def _elements(text: str, position: int) -> Iterator[LogEntry]:
    """Of a valid array, from just after its opening bracket."""
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (separator := _SEPARATOR.match(text, position)) and text[separator.end()] != "]":
        line += text.count("\n", counted, separator.end())
        counted = separator.end()
        value, position = decoder.raw_decode(text, counted)
        yield LogEntry(line, value)


def _cause(error: Exception) -> str:
    detail = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
    return f"not valid JSON ({detail})"


def conversations(entries: Iterable[LogEntry]) -> Iterator[LogEntry]:
    """The entries, with each list under a key taken apart. Events come last, as one entry for each session."""
    sessions: dict[str, LogEntry] = {}
    for entry in entries:
        record = entry.value
        if not isinstance(record, dict) or any(map(holds_messages, [record, *map(record.get, WRAPPERS)])):
            yield entry
        elif (item := next(filter(is_item, [*map(record.get, _EVENT_KEYS), record]), None)) is not None:
            # A subagent's turns are logged among the main ones, but are a conversation of their own.
            name = str([record.get(key) for key in (*_SESSION_KEYS, "agentId")] + [bool(record.get("isSidechain"))])
            _add(sessions.setdefault(name, LogEntry(entry.line, {"messages": []})).value["messages"], item)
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
