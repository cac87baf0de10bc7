"""Where a model's files are, and which version of them: a folder, or one commit of a hub repository."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.fingerprint import fingerprint

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_GGUF = (
    "{name} is in llama.cpp's GGUF format, whose cache kvsplice cannot splice. "
    "Use the transformers checkpoint that it was converted from."
)


@dataclass(frozen=True)
class Source:
    """A folder or hub repository that holds a model's files. `commit` is None for a folder."""

    name: str
    commit: str | None

    def file(self, name: str) -> Path | None:
        """One of its files, downloaded if need be."""
        return _fetch(self.name, name, self.commit)

    def revision(self, of_folder: Callable[[Path], str] = fingerprint) -> str:
        """The hub commit, or a fingerprint of a folder's files."""
        return self.commit or of_folder(Path(self.name))

    def weight_file_bytes(self) -> int | None:
        """The size of its own weights as stored, found without downloading them. None if it has none."""
        for name in _WEIGHTS:
            if index := self.file(f"{name}.index.json"):
                shards = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
                return self._bytes(sorted(shards)) or None
            if size := self._bytes([name]):
                return size
        return None

    def _bytes(self, names: list[str]) -> int:
        from huggingface_hub import get_paths_info, try_to_load_from_cache

        if self.commit is None:
            return sum(path.stat().st_size for name in names if (path := Path(self.name) / name).is_file())
        cached = [try_to_load_from_cache(self.name, name, revision=self.commit) for name in names]
        if all(isinstance(path, str) for path in cached):
            return sum(Path(str(path)).stat().st_size for path in cached)
        return sum(getattr(entry, "size", 0) for entry in get_paths_info(self.name, names, revision=self.commit))


def find_source(name: str, revision: str | None) -> Source:
    """Raises `OSError` for a name that is neither a folder nor on the hub."""
    from transformers.utils import cached_file

    path = Path(name)
    if path.is_dir():
        if (path / CONFIG).is_file() or (path / ADAPTER_CONFIG).is_file():
            return Source(name, None)
        if any(path.glob("*.gguf")):
            raise KvspliceError(_GGUF.format(name=name))
        raise KvspliceError(f"The folder {name} holds no model: it has no {CONFIG}.")
    if path.suffix.lower() == ".gguf":
        raise KvspliceError(_GGUF.format(name=name))
    if path.is_file():
        raise KvspliceError(f"{name} is a file. Name the folder that holds the model's {CONFIG} and weights.")
    try:
        found = cached_file(name, CONFIG, revision=revision)
    except OSError:
        if not (found := _fetch(name, ADAPTER_CONFIG, revision)):
            if name.lower().endswith("-gguf"):
                raise KvspliceError(_GGUF.format(name=name)) from None
            raise
    return Source(name, Path(str(found)).parent.name)


def _fetch(repository: str, name: str, revision: str | None) -> Path | None:
    from transformers.utils import cached_file

    # Offline, a file that was never looked for counts as absent, as it does for transformers.
    found = cached_file(
        repository,
        name,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None
