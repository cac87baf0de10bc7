"""Writes that a kill or a full disk cannot turn into lost data."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import to_jsonable_python

from kvsplice.interventions.errors import KvspliceError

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
            write_through(draft, "wb", text)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def as_json(value: Any) -> str:
    return json.dumps(to_jsonable_python(value), indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def write_through(path: Path, mode: str, text: str | bytes) -> None:
    with path.open(mode) as file:
        file.write(text.encode() if isinstance(text, str) else text)
        file.flush()
        os.fsync(file.fileno())
