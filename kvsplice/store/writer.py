"""A run folder that is open for writing, and the identity that guards it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten
from typing import Any

from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.items.item import Item, kind_of
from kvsplice.beds.items.pool import Pool
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.checkpoint import FOLDER_REVISION
from kvsplice.prereg.document import text_hash
from kvsplice.store.files import append_lines, as_lines, locked, mend_tail, replace_file, replace_json
from kvsplice.store.items import as_stored, item_file
from kvsplice.store.manifest import Manifest, bed_file
from kvsplice.store.run import MANIFEST, MEASUREMENTS, POOL, Run, read_manifest

_AUDIT_FILES = ("audit.jsonl", "audit_cases.jsonl", "audit_probes.jsonl")


class Writer(Run):
    """A file is this run's own only if the manifest accounted for it before it was written."""

    def __init__(self, path: Path, manifest: Manifest, earlier: Manifest | None) -> None:
        self._own_files = _files_of(earlier) if earlier else set()
        _require_absent(path, _files_of(manifest) - self._own_files)
        super().__init__(path, manifest)
        self._copy_hashes = {record.bed: record.copy_hash for record in earlier.beds.values()} if earlier else {}
        for file in [*_measured_files(path), *(path / name for name in self._own_files & {*_AUDIT_FILES})]:
            if file.exists():
                mend_tail(file)

    def claim_files(self) -> None:
        """Refuse to go on if a file that the manifest now calls for is already there, and so is someone else's."""
        _require_absent(self.path, _files_of(self.manifest) - self._own_files)
        for record in self.manifest.beds.values():
            copy = self.path / bed_file(record.bed)
            written = self._copy_hashes.get(record.bed)
            if (
                written
                and copy.exists()
                and text_hash(copy.read_text("utf-8-sig", "replace")) not in (written, record.copy_hash)
            ):
                raise KvspliceError(f"{copy} has been edited since it was stored. Move it away, or run that file.")

    def add_items(self, items: Iterable[Item]) -> None:
        by_kind = defaultdict(list)
        for item in items:
            by_kind[kind_of(item.item)].append(item)
        for kind, group in by_kind.items():
            append_lines(self.path / item_file(kind), map(as_stored, group))
            super().add_items(group)

    def add_rows(self, rows: Iterable[Measurement]) -> None:
        rows = list(rows)
        append_lines(self.path / MEASUREMENTS, (row.as_stored() for row in rows))
        super().add_rows(rows)

    def keep_pool(self, pool: Pool) -> None:
        if not (self.path / POOL).exists():
            replace_file(self.path / POOL, as_lines(row.as_stored() for row in sorted(pool.questions)))
            self._pool = pool
        self.require_pool()

    def save_manifest(self) -> None:
        replace_json(self.path / MANIFEST, self.manifest.model_dump(mode="json"))


@contextmanager
def open_writer(folder: Path, identity: dict[str, Any]) -> Iterator[Writer]:
    """Nothing is written until the caller saves the manifest."""
    with locked(folder):
        yield Writer(folder, matching_manifest(folder, identity), read_manifest(folder))


def matching_manifest(folder: Path, identity: dict[str, Any]) -> Manifest:
    """The folder's manifest, or a new one. A folder with another identity is refused."""
    stored = read_manifest(folder)
    if stored is None:
        if orphans := _measured_files(folder):
            raise KvspliceError(f"{folder} holds {orphans[0].name} but no {MANIFEST}. Choose another --out.")
        return Manifest(**identity)
    if stored.revision == identity["revision"] and stored.revision.startswith(FOLDER_REVISION):
        # A local model is known by its files, wherever it has been moved.
        identity = {**identity, "model": stored.model}
    differences = [
        f"its {key.removesuffix('_hash').replace('_', ' ')} is {_brief(key, theirs)}, not {_brief(key, ours)}"
        for key, ours in identity.items()
        if (theirs := getattr(stored, key)) not in (None, ours)
    ]
    if differences:
        raise KvspliceError(f"{folder} holds another run: {'; '.join(differences)}. Match it, or choose another --out.")
    return stored.model_copy(update=identity)


def _measured_files(folder: Path) -> list[Path]:
    return [path for pattern in (MEASUREMENTS, "items*.jsonl") for path in sorted(folder.glob(pattern))]


def _files_of(manifest: Manifest) -> set[str]:
    """Beside the manifest, items and measurements."""
    return {
        *([POOL] if manifest.pool_hash else ()),
        *(bed_file(record.bed) for record in manifest.beds.values() if record.custom),
        *(f"verdicts/{name}.json" for name in manifest.beds),
        *(f"sweeps/{name}.json" for name in manifest.sweeps),
        *(_AUDIT_FILES if manifest.audit else ()),
    }


def _require_absent(folder: Path, names: set[str]) -> None:
    for name in sorted(names):
        if (folder / name).exists():
            raise KvspliceError(f"{folder / name} was not written by kvsplice. Move it, or choose another --out.")


def _brief(key: str, value: object) -> str:
    return str(value)[:12] if key.endswith("_hash") else shorten(repr(value), 60) if key == "system" else str(value)
