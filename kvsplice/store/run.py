"""A run's stored data, in memory."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.classify import PoolIndex
from kvsplice.beds.core.measurement import Key, Measurement
from kvsplice.beds.items.item import Item, item_id
from kvsplice.beds.items.pool import Pool, Question
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.document import describe_mistakes
from kvsplice.store.items import read_item
from kvsplice.store.manifest import FORMAT_VERSION, Manifest

MANIFEST, MEASUREMENTS, POOL = "manifest.json", "measurements.jsonl", "pool.jsonl"
_MEASUREMENT, _QUESTION = TypeAdapter(Measurement), TypeAdapter(Question)

Parsed = TypeVar("Parsed")


class Run:
    """What is added here stays in memory; a `Writer` also stores it."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self.items: dict[str, Item] = {}
        self.rows: dict[Key, Measurement] = {}
        item_files = sorted(path.glob("items*.jsonl"))
        triad_rows = (row for row in self._pool.questions if not row.edited_question) if item_files else ()
        parse_item = partial(read_item, answers={row.question: row.answer for row in triad_rows})
        for file in item_files:
            self.items.update((item.item, item) for item in read_lines(file, parse_item))
        for row in read_lines(path / MEASUREMENTS, _MEASUREMENT.validate_python):
            if self.rows.setdefault(row.key, row) != row:
                raise KvspliceError(f"{path / MEASUREMENTS} holds two different measurements of {tuple(row.key)}.")

    @classmethod
    def read(cls, path: Path) -> Run:
        manifest = read_manifest(path)
        if manifest is None:
            raise KvspliceError(f"{path} is not a run folder: it has no {MANIFEST}.")
        return cls(path, manifest)

    @cached_property
    def pool_index(self) -> PoolIndex:
        """For classing free text."""
        self.require_pool()
        rows = self._pool.questions
        return PoolIndex(text for row in rows for text in (row.question, row.edited_question, row.donor_question))

    def require_pool(self) -> None:
        if self.manifest.pool_hash and self._pool.hash != self.manifest.pool_hash:
            state = "has been changed. Move it away, and rerun" if (self.path / POOL).exists() else "is missing. Rerun"
            raise KvspliceError(f"{self.path / POOL} {state} the bed with the same --pool to restore it.")

    @cached_property
    def _pool(self) -> Pool:
        rows = read_lines(self.path / POOL, _QUESTION.validate_python) if self.manifest.pool_hash else ()
        return Pool(tuple(rows))

    def finished_items(self, kind: str, count: int, design: Sequence[ProbedCell]) -> list[Item]:
        """Of the first `count`. Unfinished items are left out whole, so that all cells share their items."""
        items = [self.items[name] for index in range(count) if (name := item_id(kind, index)) in self.items]
        return [item for item in items if all(key in self.rows for probed in design for key in probed.keys(item))]

    def add_items(self, items: Iterable[Item]) -> None:
        self.items.update((item.item, item) for item in items)

    def add_rows(self, rows: Iterable[Measurement]) -> None:
        self.rows.update((row.key, row) for row in rows)


def labelled_runs(folders: Iterable[Path]) -> dict[str, Run]:
    """By model, and by folder too where a model has several runs. A folder that is named twice is read once."""
    runs = [Run.read(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]
    models = [Path(run.manifest.model).name for run in runs]
    return {
        model if models.count(model) == 1 else f"{model} ({index}: {run.path.resolve().name})": run
        for index, (model, run) in enumerate(zip(models, runs, strict=True), 1)
    }


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.is_file():
        return None
    try:
        with _reading(path):
            stored = json.loads(path.read_text(encoding="utf-8-sig"))
        if stored["format_version"] > FORMAT_VERSION:
            raise KvspliceError(f"{folder} has format {stored['format_version']}, which needs a newer kvsplice.")
        return Manifest.model_validate(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise KvspliceError(f"{path} is damaged, or is not from kvsplice: {_cause(error)}.") from None


def read_lines(path: Path, parse: Callable[[dict[str, Any]], Parsed]) -> Iterator[Parsed]:
    """Each line of a JSONL file, but for a torn last one, which a killed writer leaves."""
    if not path.exists():
        return
    with _reading(path), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip() and not is_torn(line):
                try:
                    yield parse(json.loads(line))
                except (ValueError, KeyError, TypeError) as error:
                    raise KvspliceError(f"{path}, line {number}, is damaged: {_cause(error)}.") from None


def is_torn(line: bytes) -> bool:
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
