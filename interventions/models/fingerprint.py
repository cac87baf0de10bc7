"""The revision of a model in a folder: a hash of every file that decides its answers."""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from kvsplice.interventions.user_cache import cache_folder

FOLDER_REVISION, SAMPLED_REVISION = "contents:", "files:"
# Weights, settings, the tokenizer in any of its formats, and chat templates.
_DECIDING = (
    *("*.safetensors", "*model*.bin", "*.index.json"),
    "*config.json",
    *("*token*", "*vocab*", "merges*", "*.model", "*.codes", "*.spm", "tekken.json"),
    *("chat_template*", "additional_chat_templates/*"),
)
# Some file systems keep times only to two seconds, so a file that is newer could change again unseen.
SETTLED_SECONDS = 3


def fingerprint(folder: Path) -> str:
    """The same wherever the folder is, and whatever else it holds, such as a model card or an optimiser's state."""
    files = _deciding_files(folder)
    with ThreadPoolExecutor() as threads:
        hashes = dict(zip(files, threads.map(file_hash, (folder / name for name in files)), strict=True))
    return FOLDER_REVISION + hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:16]


def _deciding_files(folder: Path) -> list[str]:
    paths = {path for pattern in _DECIDING for path in folder.glob(pattern)}
    for index in folder.glob("*.index.json"):
        paths.update(folder / shard for shard in json.loads(index.read_bytes()).get("weight_map", {}).values())
    names = (path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return sorted(name for name in names if not name.startswith("."))


def file_hash(path: Path) -> str:
    """The SHA-256 of all its bytes. It is remembered until the file's size, inode or either of its times changes."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        entry = cache_folder("file-hashes") / _stamp(path, status)
        with suppress(OSError, ValueError):
            if re.fullmatch("[0-9a-f]{64}", remembered := entry.read_text(encoding="ascii")):
                return remembered
        is_settled = time.time() - max(status.st_mtime, status.st_ctime) > SETTLED_SECONDS
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        if is_settled and entry.name == _stamp(path, os.fstat(file.fileno())):
            with suppress(OSError):
                entry.parent.mkdir(parents=True, exist_ok=True)
                entry.write_text(digest, encoding="ascii")
    return digest


def _stamp(path: Path, status: os.stat_result) -> str:
    """A program can set a file's time of modification back, but not its time of change."""
    facts = (str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def sampled_fingerprint(folder: Path) -> str:
    """The revision that some stored run folders have. It reads too little to tell all models apart."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".bin") or path.name in (
            "config.json",
            "adapter_config.json",
            "tokenizer.json",
        ):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // 512, 2**14)):
                    file.seek(offset)
                    digest.update(file.read(2**14))
    return SAMPLED_REVISION + digest.hexdigest()[:16]
