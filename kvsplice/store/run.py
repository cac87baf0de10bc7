"""A run folder: its items and measurements, and the identity that guards them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from textwrap import shorten
from typing import Any

from pydantic import TypeAdapter

from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.classify import PoolIndex
from kvsplice.beds.core.measurement import Key, Measurement
from kvsplice.beds.items.item import Item, item_id, kind_of
from kvsplice.beds.items.pool import Pool, Question
from kvsplice.beds.items.sums import WITH_PRODUCT, Operands
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.fingerprint import FOLDER_REVISION, SAMPLED_REVISION
from kvsplice.prereg.document import text_hash
from kvsplice.store.folder import Folder, Table, as_lines, read_header
from kvsplice.store.manifest import FORMAT_VERSION, Manifest, bed_file

MANIFEST = "manifest.json"
MEASUREMENTS = Table(
    "measurements.jsonl", TypeAdapter(Measurement).validate_python, attrgetter("key"), Measurement.as_stored
)
POOL = Table("pool.jsonl", Question.from_stored, lambda row: row, Question.as_stored)
ITEM_FILES = "items*.jsonl"
IDENTITY = ("model", "revision", "dtype", "template_hash", "layout", "pool_hash", "seed", "item_set", "system")
_ITEM = TypeAdapter(Item)

_FIELDS = {field.name for field in fields(Item)}
_ALWAYS_STORED = {
    *("item", "triad", "question", "edited_question", "donor_question", "reply", "reply_ids", "truncated"),
    *("instruction", "paraphrase", "improbable_reply"),
}


class Run(Folder):
    """A run folder's `manifest`, its `items` by id, and its measurements, `rows`, by key."""

    def __init__(self, path: Path, manifest: Manifest, *, writable: bool = False) -> None:
        super().__init__(path, writable=writable)
        self.manifest = manifest
        self.rows: dict[Key, Measurement] = self[MEASUREMENTS]
        self.items: dict[str, Item] = {}
        for file in sorted(path.glob(ITEM_FILES)):
            self.items |= self[self._item_table(file.name)]

    @classmethod
    def read(cls, path: Path) -> Run:
        manifest = read_manifest(path)
        if manifest is None:
            raise KvspliceError(f"{path} is not a run folder: it has no {MANIFEST}.")
        return cls(path, manifest)

    @classmethod
    def open(cls, path: Path, identity: Mapping[str, Any], shard: str | None, *, writable: bool) -> Run:
        """The folder's run, or a new one. A folder with another identity is refused. Nothing is written yet."""
        stored = read_header(path / MANIFEST, Manifest, FORMAT_VERSION, (MEASUREMENTS.file, ITEM_FILES))
        if stored and stored.shard != shard:
            theirs, ours = (f"shard {name}" if name else "a whole run" for name in (stored.shard, shard))
            raise KvspliceError(f"{path} holds {theirs}, not {ours}. Match --shard, or choose another --out.")
        if stored and (differences := identity_differences(stored, identity)):
            raise KvspliceError(f"{path} holds another run: {differences}. Match it, or choose another --out.")
        manifest = with_identity(stored, identity) if stored else Manifest(**identity, shard=shard)
        Folder(path).require_absent(_files_of(manifest) - (_files_of(stored) if stored else set()))
        return cls(path, manifest, writable=writable)

    @contextmanager
    def claiming_files(self) -> Iterator[None]:
        """Around changes to the manifest. A file is the run's own only if the manifest named it beforehand."""
        own, copies = _files_of(self.manifest), {r.bed: r.copy_hash for r in self.manifest.beds.values()}
        yield
        self.require_absent(_files_of(self.manifest) - own)
        for record in self.manifest.beds.values():
            copy, written = self.path / bed_file(record.bed), copies.get(record.bed)
            text = copy.read_text("utf-8-sig", "replace") if written and copy.exists() else None
            if text is not None and text_hash(text) not in (written, record.copy_hash):
                raise KvspliceError(f"{copy} has been edited since it was stored. Move it away, or run that file.")

    @property
    def holds_answers(self) -> bool:
        """Whether a model has written anything into the folder: an item's reply, or a row of any task's."""
        return any(path.name != POOL.file and path.stat().st_size for path in self.path.glob("*.jsonl"))

    def save_manifest(self) -> None:
        self.save(MANIFEST, self.manifest)

    def add_items(self, items: Iterable[Item]) -> None:
        for kind, group in groupby(items, lambda item: kind_of(item.item)):
            own = list(group)
            self.add(self._item_table("items.jsonl" if kind == "main" else f"items_{kind}.jsonl"), own)
            self.items.update((item.item, item) for item in own)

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
        by_questions = defaultdict(list)
        for row in self._pool.questions:
            by_questions[row.question, row.edited_question, row.donor_question, row.around].append(row)
        columns = {}
        for name, item in self.items.items():
            given = by_questions.get((item.question, item.edited_question, item.donor_question, item.around))
            # A row that the pool does not pair gets its partners from a triad.
            rows = given or by_questions.get((item.question, "", "", item.around), [])
            for row in sorted(rows, key=lambda row: (row.reply.strip() != item.reply.strip(), bool(row.reply)))[:1]:
                columns[name] = ({"topic": row.topic} if row.topic else {}) | row.others
        return columns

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


def read_manifest(folder: Path) -> Manifest | None:
    return read_header(folder / MANIFEST, Manifest, FORMAT_VERSION)


def labelled_runs(folders: Iterable[Path]) -> dict[str, Run]:
    """By model, and by folder too where a model has several runs. A folder that is named twice is read once."""
    runs = [Run.read(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]
    models = [Path(run.manifest.model).name for run in runs]
    return {
        model if models.count(model) == 1 else f"{model} ({index}: {run.path.resolve().name})": run
        for index, (model, run) in enumerate(zip(models, runs, strict=True), 1)
    }


def identity_differences(stored: Manifest, identity: Mapping[str, Any]) -> str:
    """In words. It is empty if the two may be one run."""
    # A local model is known by its files, wherever it has been moved.
    is_local = stored.revision.startswith((FOLDER_REVISION, SAMPLED_REVISION))
    may_differ = {"model"} if is_local and stored.revision == identity["revision"] else set()
    return "; ".join(
        f"its {key.removesuffix('_hash').replace('_', ' ')} is {_brief(key, theirs)}, not {_brief(key, ours)}"
        for key, ours in identity.items()
        if (theirs := getattr(stored, key)) not in (None, ours) and key not in may_differ
    )


def with_identity(stored: Manifest, identity: Mapping[str, Any]) -> Manifest:
    """With the identity fields that it still lacked."""
    return stored.model_copy(update={key: value for key, value in identity.items() if getattr(stored, key) is None})


def _files_of(manifest: Manifest) -> set[str]:
    """Beside the manifest, items and measurements."""
    return {
        *([POOL.file] if manifest.pool_hash else ()),
        *(bed_file(record.bed) for record in manifest.beds.values() if record.custom),
        *(f"verdicts/{name}.json" for name in manifest.beds),
        *(f"sweeps/{name}.json" for name in manifest.sweeps),
    }


def _brief(key: str, value: object) -> str:
    return str(value)[:12] if key.endswith("_hash") else shorten(repr(value), 60) if key == "system" else str(value)


def _item_as_stored(item: Item) -> dict[str, Any]:
    """An item's facts stand beside its fields, and a field that it does not use is left out."""
    always = _ITEM.dump_python(item, mode="json", include=_ALWAYS_STORED)
    used = _ITEM.dump_python(item, mode="json", exclude={"facts"}, exclude_defaults=True)
    return {**always, **item.facts, **used}


def _read_item(row: dict[str, Any], answers: Mapping[str, str]) -> Item:
    """`answers` are the pool's, by question, for the items of a release that did not store them."""
    facts = {name: value for name, value in row.items() if name not in _FIELDS and isinstance(value, int | str)}
    item = _ITEM.validate_python({**row, "facts": facts})
    if "differs_in" in facts and not item.document:
        # The first release kept a sum's operands, and not the text round them.
        return replace(Operands.of(item).as_item(item.item, item.triad, WITH_PRODUCT.frame), reply_ids=item.reply_ids)
    if item.answer or item.edited_answer or item.donor_answer:
        return item
    own, edited, donor = (answers.get(item.wording(role), "") for role in ("original", "edited", "donor"))
    return replace(item, answer=own, edited_answer=edited, donor_answer=donor)
