"""Passed proofs and splice checks, kept in the user's cache folder so that a model is not tested at every start.

An entry is named by a hash of all that it depends on. One that cannot be read or written only costs the time to
test again.
"""

from __future__ import annotations

import hashlib
import inspect
import json
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.admission import admit
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.user_cache import cache_folder
from kvsplice.provenance import engine_digest, source_digest
from kvsplice.store.files import locked, replace_file

Kept = TypeVar("Kept")


class Remembered(Generic[Kept]):
    """One result of type `kind`, which holds for a transformers `config` and `conditions` under this code."""

    def __init__(self, kind: type[Kept], config: Any, *conditions: object) -> None:
        # An edit to transformers' own files changes no version number.
        modelling = [source_digest(Path(inspect.getfile(type(c))).parent) for c in (config, config.get_text_config())]
        code = [engine_digest(), modelling, _installed()]
        key = json.dumps([code, config.to_json_string(use_diff=False), conditions], sort_keys=True)
        folder = cache_folder("passed")
        self._path = folder / f"{kind.__name__.lower()}-{hashlib.sha256(key.encode()).hexdigest()}.json"
        self._adapter = TypeAdapter(kind)

    def recall(self) -> Kept | None:
        with suppress(OSError, ValueError):
            return self._adapter.validate_json(self._path.read_bytes())
        return None

    def keep(self, result: Kept) -> None:
        with suppress(OSError, KvspliceError), locked(self._path.parent):
            replace_file(self._path, self._adapter.dump_json(result))

    def forget(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def admit_once(config: Any, name: str, *, anew: bool = False) -> Architecture:
    """As `admit`, but a config that has been proved is not proved again, unless `anew`."""
    remembered = Remembered(Architecture, config)
    if anew:
        remembered.forget()
    elif architecture := remembered.recall():
        return architecture
    remembered.keep(architecture := admit(config, name, anew=anew))
    return architecture


@cache
def _installed() -> list[str]:
    """Every package, since transformers takes kernels and quantisers from whichever are there."""
    return sorted({f"{(about := package.metadata)['Name']} {about['Version']}" for package in distributions()})
