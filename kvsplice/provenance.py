"""Which code made a measurement."""

from __future__ import annotations

import hashlib
import json
import subprocess
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from kvsplice import interventions

VERSION = "0.2.0"
_SOURCE = ("beds", "interventions", "kvsplice", "prereg", "stats")


def engine_digest() -> str:
    """A hash of all the engine's code, so that no passed splice check outlives a change to any of it."""
    return source_digest(Path(interventions.__file__).parent)


def source_digest(folder: Path) -> str:
    sources = sorted(folder.rglob("*.py"))
    return hashlib.sha256("".join(path.read_text(encoding="utf-8") for path in sources).encode()).hexdigest()[:16]


def commit() -> str | None:
    """The checkout's commit, marked if its source has been changed, or the one installed from git."""
    root = Path(__file__).parent.parent
    try:
        if not (root / ".git").exists():
            origin = json.loads(distribution("kvsplice").read_text("direct_url.json") or "{}")
            return origin.get("vcs_info", {}).get("commit_id")  # type: ignore[no-any-return]
        head, changes = (
            subprocess.run(["git", "-C", root, *words], capture_output=True, text=True, check=True).stdout.strip()
            for words in (["rev-parse", "HEAD"], ["status", "--porcelain", "--", *_SOURCE])
        )
    except (PackageNotFoundError, OSError, subprocess.CalledProcessError):
        return None
    return f"{head}+changes" if changes else head


def now() -> str:
    """In UTC, as ISO 8601."""
    return datetime.now(UTC).isoformat(timespec="seconds")
