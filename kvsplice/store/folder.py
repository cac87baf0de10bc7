"""The one store: a folder with a JSON header, and tables of keyed rows that are appended to JSON Lines files."""

from __future__ import annotations

import json
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.document import describe_mistakes
from kvsplice.store.files import as_json, explained, replace_file, write_through
from kvsplice.store.old_formats import row_upgrader, upgraded_header

Row = TypeVar("Row")
Header = TypeVar("Header", bound=BaseModel)


@dataclass(frozen=True)
class Table(Generic[Row]):
    """A file of rows: how a row is read, what names it, and how it is written."""

    file: str
    parse: Callable[[dict[str, Any]], Row]
    key: Callable[[Row], Hashable]
    dump: Callable[[Row], object] = lambda row: row


class Folder:
    """The tables of one folder, each read when it is first needed.

    Unless it is `writable`, additions stay in memory, as in a dry run. Whoever writes must hold the folder's lock.
    """

    def __init__(self, path: Path, *, writable: bool = False) -> None:
        self.path, self.writable = path, writable
        self._tables: dict[str, dict[Any, Any]] = {}
        self._mended: set[str] = set()

    def __getitem__(self, table: Table[Row]) -> dict[Any, Row]:
        if table.file not in self._tables:
            rows: dict[Any, Row] = {}
            upgraded = row_upgrader(table.file, partial(_stored_rows, self.path))
            for row in _read_lines(self.path / table.file, lambda stored: table.parse(upgraded(stored))):
                if rows.setdefault(key := table.key(row), row) != row:
                    name = tuple(key) if isinstance(key, tuple) else key
                    raise KvspliceError(f"{self.path / table.file} holds two different rows of {name!r}.")
            self._tables[table.file] = rows
        return self._tables[table.file]

    def add(self, table: Table[Row], rows: Iterable[Row]) -> None:
        held, path, rows = self[table], self.path / table.file, list(rows)
        if rows and self.writable:
            with explained(path):
                if table.file not in self._mended and path.exists():
                    _mend_tail(path)
                self._mended.add(table.file)
                write_through(path, "ab", as_lines(map(table.dump, rows)))
        held.update((table.key(row), row) for row in rows)

    def correct(self, table: Table[Row], rows: Iterable[Row]) -> None:
        """Put `rows` in place of those with their keys. It is for what a user says of a row, never for an answer."""
        held = self[table]
        if changed := {table.key(row): row for row in rows if row != held.get(table.key(row))}:
            held |= changed
            self.save(table.file, as_lines(map(table.dump, held.values())))

    def save(self, name: str, content: str | BaseModel) -> None:
        """Replace a whole file."""
        if self.writable:
            replace_file(self.path / name, content if isinstance(content, str) else as_json(content))

    def require_absent(self, names: Iterable[str]) -> None:
        """Refuse to go on if a file that is about to be begun is there already, and so is someone else's."""
        for name in sorted(names):
            if (self.path / name).exists():
                raise KvspliceError(
                    f"{self.path / name} was not written by kvsplice. Move it, or choose another --out."
                )


def read_header(path: Path, shape: type[Header], newest_format: int, tables: Iterable[str] = ()) -> Header | None:
    """None if there is no such file, in which case no file beside it may match a pattern of `tables`."""
    if not os.path.lexists(path):
        for orphan in (file for pattern in tables for file in sorted(path.parent.glob(pattern))):
            raise KvspliceError(f"{path.parent} holds {orphan.name} but no {path.name}. Choose another --out.")
        return None
    try:
        with _reading(path):
            stored = json.loads(path.read_text(encoding="utf-8-sig"))
        if stored["format_version"] > newest_format:
            raise KvspliceError(f"{path} has format {stored['format_version']}, which needs a newer kvsplice.")
        return shape.model_validate(upgraded_header(path.name, stored, partial(_stored_rows, path.parent)))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise KvspliceError(f"{path} is damaged, or is not from kvsplice: {_cause(error)}.") from None


def _stored_rows(folder: Path, file: str) -> Iterator[dict[str, Any]]:
    return _read_lines(folder / file, dict)


def _read_lines(path: Path, parse: Callable[[dict[str, Any]], Row]) -> Iterator[Row]:
    """Each line of a JSONL file, but for a torn last one, which a killed writer leaves."""
    if not path.exists():
        return
    with _reading(path), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip() and not _is_torn(line):
                try:
                    yield parse(json.loads(line))
                except (ValueError, KeyError, TypeError) as error:
                    raise KvspliceError(f"{path}, line {number}, is damaged: {_cause(error)}.") from None


def _is_torn(line: bytes) -> bool:
    if line.endswith(b"\n"):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KvspliceError(f"Cannot read {path}: {error.strerror}.") from None


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return describe_mistakes(error)
    return f"it has no {error}" if isinstance(error, KeyError) else str(error)


def as_lines(rows: Iterable[Any]) -> str:
    # ASCII, so that no reader takes a model's U+2028 for the end of a line.
    return "".join(json.dumps(to_jsonable_python(row), allow_nan=False) + "\n" for row in rows)


def _mend_tail(path: Path) -> None:
    """Make `path` safe to append to, by dropping a torn last line or ending a whole one."""
    with path.open("r+b") as file:
        for last in deque(file, maxlen=1):
            if _is_torn(last):
                file.truncate(file.tell() - len(last))
            elif not last.endswith(b"\n"):
                file.write(b"\n")
