"""Which code made a measurement."""

from __future__ import annotations

import json
import subprocess
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

VERSION = "0.1.0"
_SOURCE = ("beds", "interventions", "kvsplice", "prereg", "stats")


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
