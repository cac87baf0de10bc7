"""Printing in which users' and models' text stays text."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LOG_WIDTH = 180


def literal(text: object, style: str = "") -> Text:
    """Without markup, and with control characters spelled out."""
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text)), style)


def say(text: object = "", style: str = "", *, err: bool = False) -> None:
    Console(stderr=err).print(literal(text, style), soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], styles: Iterable[str] = ()) -> None:
    """Columns that are empty throughout are left out."""
    cells = [[literal(cell) for cell in row] for row in rows]
    if not cells:
        return
    used = [index for index in range(len(header)) if any(row[index].plain for row in cells)]
    grid, remaining = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)), iter(styles)
    for index in used:
        grid.add_column(literal(header[index]), overflow="fold")
    for row in cells:
        grid.add_row(*(row[index] for index in used), style=next(remaining, ""))
    Console(width=None if sys.stdout.isatty() else _LOG_WIDTH).print(grid, "")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1, allow_nan=False))
