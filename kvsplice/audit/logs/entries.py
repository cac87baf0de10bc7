"""The entries of a JSON or JSON Lines file, each with its line."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvsplice.audit.cases import SpeltNumber
from kvsplice.audit.logs.dialects import is_message
from kvsplice.interventions.errors import KvspliceError

# A bracket alone on its line, before which stand at most a Markdown fence and comments.
_DOCUMENT = re.compile(r"(?:\s*+(?:```|#|//).*+)*+\s*+(?:\[\{?|\{)[^\S\n]*+(?:\n|\Z)")
_SEPARATOR = re.compile(r"\s*,?\s*")
_DECODER = json.JSONDecoder(parse_float=SpeltNumber)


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
        document = _DECODER.decode(text)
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
                yield LogEntry(number, _DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield LogEntry(number, fault=_cause(error))


def _elements(text: str, position: int) -> Iterator[LogEntry]:
    """Of a valid array, from just after its opening bracket."""
    line, counted = 1, 0
    while (separator := _SEPARATOR.match(text, position)) and text[separator.end()] != "]":
        line += text.count("\n", counted, separator.end())
        counted = separator.end()
        value, position = _DECODER.raw_decode(text, counted)
        yield LogEntry(line, value)


def _cause(error: Exception) -> str:
    detail = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
    return f"not valid JSON ({detail})"
