"""A run folder that is open for writing, and the identity that guards it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kvsplice.beds.core.bed import Row
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.pool import Pool
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.checkpoint import FOLDER_REVISION
from kvsplice.store.files import append_lines, as_lines, locked, mend_tail, replace_file, replace_json
from kvsplice.store.manifest import Manifest
from kvsplice.store.run import MANIFEST, MEASUREMENTS, POOL, Run, read_manifest

_APPENDED = (MEASUREMENTS, "items*.jsonl", "audit.jsonl", "audit_cases.jsonl", "audit_probes.jsonl")


class Writer(Run):
    def add_items(self, items: Iterable[Item]) -> None:
        by_kind = defaultdict(list)
        for item in items:
            by_kind[item.item.rpartition("-")[0]].append(item)
        for kind, group in by_kind.items():
            append_lines(self.path / ("items.jsonl" if kind == "main" else f"items_{kind}.jsonl"), map(asdict, group))
            super().add_items(group)

    def add_rows(self, rows: Iterable[Row]) -> None:
        rows = list(rows)
        append_lines(self.path / MEASUREMENTS, rows)
        super().add_rows(rows)

    def keep_pool(self, pool: Pool) -> None:
        replace_file(self.path / POOL, as_lines(map(asdict, sorted(pool.questions))))

    def save_manifest(self) -> None:
        replace_json(self.path / MANIFEST, self.manifest.model_dump(mode="json"))


@contextmanager
def open_writer(folder: Path, identity: dict[str, Any]) -> Iterator[Writer]:
    """Nothing is written until the caller saves the manifest."""
    with locked(folder):
        writer = Writer(folder, matching_manifest(folder, identity))
        for path in _appended_files(folder):
            mend_tail(path)
        yield writer


def matching_manifest(folder: Path, identity: dict[str, Any]) -> Manifest:
    """The folder's manifest, or a new one. A folder with another identity is refused."""
    stored = read_manifest(folder)
    if stored is None:
        if orphans := _appended_files(folder):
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


def _appended_files(folder: Path) -> list[Path]:
    return [path for pattern in _APPENDED for path in sorted(folder.glob(pattern))]


def _brief(key: str, value: object) -> str:
    return str(value)[:12] if key.endswith("_hash") else str(value)
