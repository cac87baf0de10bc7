"""Where kvsplice keeps what it has found out, and could find out again."""

from __future__ import annotations

import os
from pathlib import Path

from platformdirs import user_cache_path

CACHE_VARIABLE = "KVSPLICE_CACHE"


def cache_folder(name: str) -> Path:
    """The folder for one kind of entry. It may not exist yet."""
    return Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("kvsplice")).expanduser() / name
