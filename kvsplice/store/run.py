"""A run's stored data, in memory."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from kvsplice.beds.core.bed import Key, Row
from kvsplice.beds.items.item import Item, item_id
from kvsplice.beds.items.sums import Sum
from kvsplice.beds.items.text import normalise
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.entry import describe_mistakes
from kvsplice.store.manifest import FORMAT_VERSION, Manifest

MANIFEST, MEASUREMENTS, POOL = "manifest.json", "measurements.jsonl", "pool.jsonl"
_ITEM, _SUM = TypeAdapter(Item), TypeAdapter(Sum)

Parsed = TypeVar("Parsed")


class Run:
    """What is added here stays in memory; a `Writer` also stores it."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self.items: dict[str, Item] = {}
        for file in sorted(path.glob("items*.jsonl")):
            self.items.update((item.item, item) for item in read_lines(file, _item))
        self.rows: dict[Key, Row] = {}
        for key, row in read_lines(path / MEASUREMENTS, _measurement):
            if self.rows.setdefault(key, row) != row:
                raise KvspliceError(f"{path / MEASUREMENTS} holds two different measurements of {key}.")

    @classmethod
    def read(cls, path: Path) -> Run:
        manifest = read_manifest(path)
        if manifest is None:
            raise KvspliceError(f"{path} is not a run folder: it has no {MANIFEST}.")
        return cls(path, manifest)

    @cached_property
    def pool_questions(self) -> frozenset[str]:
        """Normalised, for classifying free text."""
        if self.manifest.pool_hash and not (self.path / POOL).exists():
            raise KvspliceError(f"{self.path / POOL} is missing. Rerun the bed with the same --pool to restore it.")
        return frozenset(read_lines(self.path / POOL, lambda row: normalise(row["question"])))

    def first_items(self, kind: str, count: int) -> list[Item]:
        return [self.items[name] for index in range(count) if (name := item_id(kind, index)) in self.items]

    def add_items(self, items: Iterable[Item]) -> None:
        self.items.update((item.item, item) for item in items)

    def add_rows(self, rows: Iterable[Row]) -> None:
        self.rows.update(map(_measurement, rows))


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.is_file():
        return None
    try:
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
    with path.open("rb") as file:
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


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return describe_mistakes(error)
    return f"it has no {error}" if isinstance(error, KeyError) else str(error)


def _item(row: dict[str, Any]) -> Item:
    return (_SUM if "differs_in" in row else _ITEM).validate_python(row)


def _measurement(row: Row) -> tuple[Key, Row]:
    numbers = [row[name] for name in ("log_odds", "mass", "surprisal") if name in row]
    # NaN marks a cell that does not apply, so a stored one would silently drop its item.
    if not all(isinstance(number, int | float) and abs(number) < float("inf") for number in numbers):
        raise ValueError("a measurement is not a finite number")
    if not numbers and not isinstance(row["text"], str):
        raise ValueError("its text is not text")
    return (row["item"], row["cell"], row["probe"], row.get("order")), row
