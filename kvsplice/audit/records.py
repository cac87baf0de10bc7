"""An audit's files in a run folder."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from kvsplice.beds.core.bed import Row
from kvsplice.store.files import append_lines
from kvsplice.store.run import read_lines

CASES, ANSWERS, PROBES = "audit_cases.jsonl", "audit.jsonl", "audit_probes.jsonl"
_KEYS = {CASES: ("case",), ANSWERS: ("case", "policy"), PROBES: ("case", "policy", "probe", "order")}


class Records:
    """Each file's rows, by the fields that name one. Without `stored`, additions stay in memory."""

    def __init__(self, folder: Path, *, stored: bool = False) -> None:
        self._folder = folder if stored else None
        self._files = {name: dict(read_lines(folder / name, partial(_keyed, name))) for name in _KEYS}
        self.cases, self.answers, self.probes = (self._files[name] for name in (CASES, ANSWERS, PROBES))

    def add(self, name: str, rows: list[Row]) -> None:
        if rows and self._folder:
            append_lines(self._folder / name, rows)
        self._files[name].update(_keyed(name, row) for row in rows)


def _keyed(name: str, row: Row) -> tuple[tuple[Any, ...], Row]:
    return (str(row["case"]), *(row[field] for field in _KEYS[name][1:])), row
