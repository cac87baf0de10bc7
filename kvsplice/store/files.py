"""Writes that a kill or a full disk cannot turn into lost data."""

from __future__ import annotations

import errno
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import to_jsonable_python

from kvsplice.interventions.errors import KvspliceError
from kvsplice.store.run import is_torn

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process dies, so a killed run leaves none behind."""
    if folder.is_file():
        raise KvspliceError(f"{folder} is a file, and --out takes a folder.")
    with explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise KvspliceError(f"{folder} is in use by another process. Wait, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = " Finished work is kept: make room, and rerun to resume." if error.errno in _NO_ROOM else ""
        raise KvspliceError(f"Cannot write {path}: {error.strerror}.{advice}") from None


def replace_file(path: Path, text: str | bytes) -> None:
    draft = path.parent / f".{path.name}.partial"
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write(draft, "wb", text)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def replace_json(path: Path, value: Any) -> None:
    replace_file(path, json.dumps(to_jsonable_python(value), indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def as_lines(rows: Iterable[Any]) -> str:
    # ASCII, so that no reader takes a model's U+2028 for the end of a line.
    return "".join(json.dumps(to_jsonable_python(row), allow_nan=False) + "\n" for row in rows)


def append_lines(path: Path, rows: Iterable[Any]) -> None:
    with explained(path):
        _write(path, "ab", as_lines(rows))


def mend_tail(path: Path) -> None:
    """Make `path` safe to append to, by dropping a torn last line or ending a whole one."""
    with explained(path), path.open("r+b") as file:
        for last in deque(file, maxlen=1):
            if is_torn(last):
                file.truncate(file.tell() - len(last))
            elif not last.endswith(b"\n"):
                file.write(b"\n")


def _write(path: Path, mode: str, text: str | bytes) -> None:
    with path.open(mode) as file:
        file.write(text.encode() if isinstance(text, str) else text)
        file.flush()
        os.fsync(file.fileno())
