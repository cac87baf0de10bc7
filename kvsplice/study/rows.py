"""What beds and sweeps store in a run folder: the pool, its items, and their measurements."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from kvsplice.beds.catalogue import BEDS
from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.classify import PoolIndex
from kvsplice.beds.core.measurement import Key, Measurement
from kvsplice.beds.items.item import Item, item_id, kind_of
from kvsplice.beds.items.pool import Pool, Question
from kvsplice.interventions.errors import KvspliceError
from kvsplice.store.folder import Table, as_lines
from kvsplice.store.manifest import Manifest
from kvsplice.store.model import ITEM_FILES, MEASUREMENTS_FILE, POOL_FILE, ModelFolder
from kvsplice.store.old_formats import upgraded_item

MEASUREMENTS = Table(
    MEASUREMENTS_FILE, TypeAdapter(Measurement).validate_python, attrgetter("key"), Measurement.as_stored
)
POOL = Table(POOL_FILE, Question.from_stored, lambda row: row, Question.as_stored)
_ITEM = TypeAdapter(Item)

_FIELDS = {field.name for field in fields(Item)}
_ALWAYS_STORED = {
    *("item", "triad", "question", "edited_question", "donor_question", "reply", "reply_ids", "truncated"),
    *("instruction", "paraphrase", "improbable_reply"),
}


class Run(ModelFolder):
    """A run folder's `manifest`, its `items` by id, and its measurements, `rows`, by key."""

    def __init__(self, path: Path, manifest: Manifest, *, writable: bool = False) -> None:
        super().__init__(path, manifest, writable=writable)
        self.rows: dict[Key, Measurement] = self[MEASUREMENTS]
        self.items: dict[str, Item] = {}
        for file in sorted(path.glob(ITEM_FILES)):
            self.items |= self[self._item_table(file.name)]

    def add_items(self, items: Iterable[Item]) -> None:
        for kind, group in groupby(items, lambda item: kind_of(item.item)):
            of_kind = list(group)
            self.add(self._item_table("items.jsonl" if kind == "main" else f"items_{kind}.jsonl"), of_kind)
            self.items.update((item.item, item) for item in of_kind)

    def keep_pool(self, pool: Pool) -> None:
        if not (self.path / POOL.file).exists():
            self.correct(POOL, sorted(pool.questions))
            self._pool = pool
        self._require_pool()
        # The user's own columns may have been changed.
        if (stored := [row.as_stored() for row in sorted(pool.questions)]) != [
            row.as_stored() for row in sorted(self._pool.questions)
        ]:
            self.save(POOL.file, as_lines(stored))
            self._pool = pool

    def own_columns(self) -> dict[str, dict[str, Any]]:
        """By item, its row's topic and the columns that the user added to the pool."""
        return {name: self._pool.columns_of(item) for name, item in self.items.items()}

    @cached_property
    def pool_index(self) -> PoolIndex:
        """For classing free text."""
        self._require_pool()
        rows = self._pool.questions
        return PoolIndex(text for row in rows for text in (row.question, row.edited_question, row.donor_question))

    def finished_items(self, kind: str, count: int, design: Sequence[ProbedCell]) -> list[Item]:
        """Of the first `count`. Unfinished items are left out whole, so that all cells share their items."""
        items = [self.items[name] for index in range(count) if (name := item_id(kind, index)) in self.items]
        return [item for item in items if all(key in self.rows for probed in design for key in probed.keys(item))]

    def _require_pool(self) -> None:
        path = self.path / POOL.file
        if self.manifest.pool_hash and self._pool.hash != self.manifest.pool_hash:
            state = "has been changed. Move it away, and rerun" if path.exists() else "is missing. Rerun"
            raise KvspliceError(f"{path} {state} the bed with the same --pool to restore it.")

    @cached_property
    def _pool(self) -> Pool:
        return Pool(tuple(self[POOL]) if self.manifest.pool_hash else ())

    @cached_property
    def _answers(self) -> dict[str, str]:
        return {row.question: row.answer for row in self._pool.questions if not row.edited_question}

    def _item_table(self, file: str) -> Table[Item]:
        return Table(file, lambda row: _read_item(row, self._answers), attrgetter("item"), _item_as_stored)


def labelled_runs(folders: Iterable[Path]) -> dict[str, Run]:
    """By model. Of a model's several runs, all are named by folder too, but the only one with built-in beds.

    A folder that is named twice is read once.
    """
    runs = [Run.read(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]
    models = [Path(run.manifest.model).name for run in runs]
    with_beds = [
        model if BEDS.keys() & run.manifest.beds.keys() else "" for model, run in zip(models, runs, strict=True)
    ]
    labelled = {}
    for index, (model, own, run) in enumerate(zip(models, with_beds, runs, strict=True), 1):
        is_plain = models.count(model) == 1 or (own and with_beds.count(own) == 1)
        labelled[model if is_plain else f"{model} ({index}: {run.path.resolve().name})"] = run
    return labelled


def _item_as_stored(item: Item) -> dict[str, Any]:
    """An item's facts stand beside its fields, and a field that it does not use is left out."""
    always = _ITEM.dump_python(item, mode="json", include=_ALWAYS_STORED)
    used = _ITEM.dump_python(item, mode="json", exclude={"facts"}, exclude_defaults=True)
    return {**always, **item.facts, **used}


def _read_item(row: dict[str, Any], answers: Mapping[str, str]) -> Item:
    """`answers` are the pool's, by question."""
    facts = {name: value for name, value in row.items() if name not in _FIELDS and isinstance(value, int | str)}
    return upgraded_item(_ITEM.validate_python({**row, "facts": facts}), answers)
