"""A run folder: its manifest, and the identity of the model that guards its rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten
from typing import Any, Self

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.fingerprint import FOLDER_REVISION, SAMPLED_REVISION
from kvsplice.prereg.document import text_hash
from kvsplice.store.folder import Folder, read_header
from kvsplice.store.manifest import FORMAT_VERSION, Manifest, bed_file

MANIFEST, MEASUREMENTS_FILE, POOL_FILE, ITEM_FILES = "manifest.json", "measurements.jsonl", "pool.jsonl", "items*.jsonl"
IDENTITY = ("model", "revision", "dtype", "template_hash", "layout", "pool_hash", "seed", "item_set", "system")


class ModelFolder(Folder):
    """A run folder, whose `manifest` says which model wrote its rows. Each feature declares its own tables."""

    def __init__(self, path: Path, manifest: Manifest, *, writable: bool = False) -> None:
        super().__init__(path, writable=writable)
        self.manifest = manifest

    @classmethod
    def read(cls, path: Path) -> Self:
        manifest = read_manifest(path)
        if manifest is None:
            raise KvspliceError(f"{path} is not a run folder: it has no {MANIFEST}.")
        return cls(path, manifest)

    @classmethod
    def open(cls, path: Path, identity: Mapping[str, Any], shard: str | None, *, writable: bool) -> Self:
        """The folder's run, or a new one. A folder with another identity is refused. Nothing is written yet."""
        stored = read_header(path / MANIFEST, Manifest, FORMAT_VERSION, (MEASUREMENTS_FILE, ITEM_FILES))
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
        claimed = _files_of(self.manifest)
        copies = {record.bed: record.copy_hash for record in self.manifest.beds.values()}
        yield
        self.require_absent(_files_of(self.manifest) - claimed)
        for record in self.manifest.beds.values():
            copy, written = self.path / bed_file(record.bed), copies.get(record.bed)
            text = copy.read_text("utf-8-sig", "replace") if written and copy.exists() else None
            if text is not None and text_hash(text) not in (written, record.copy_hash):
                raise KvspliceError(f"{copy} has been edited since it was stored. Move it away, or run that file.")

    @property
    def holds_answers(self) -> bool:
        """Whether a model has written anything into the folder: an item's reply, or a row of any task's."""
        return any(path.name != POOL_FILE and path.stat().st_size for path in self.path.glob("*.jsonl"))

    def save_manifest(self) -> None:
        self.save(MANIFEST, self.manifest)


def read_manifest(folder: Path) -> Manifest | None:
    return read_header(folder / MANIFEST, Manifest, FORMAT_VERSION)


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
        *([POOL_FILE] if manifest.pool_hash else ()),
        *(bed_file(record.bed) for record in manifest.beds.values() if record.custom),
        *(f"verdicts/{name}.json" for name in manifest.beds),
        *(f"sweeps/{name}.json" for name in manifest.sweeps),
    }


def _brief(key: str, value: object) -> str:
    return str(value)[:12] if key.endswith("_hash") else shorten(repr(value), 60) if key == "system" else str(value)
