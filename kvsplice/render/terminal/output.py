"""Printing in which users' and models' text stays text."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import to_jsonable_python
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvsplice.render.formats import printable
from kvsplice.render.tables import text_table

_LOG_WIDTH = 180


def literal(text: object, style: str = "") -> Text:
    """Without markup, and with control characters spelled out."""
    return Text(printable(text), style)


def say(text: object = "", style: str = "", *, err: bool = False) -> None:
    Console(stderr=err).print(literal(text, style), soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], styles: Iterable[str] = ()) -> None:
    header, rows = text_table(header, rows)
    if not rows:
        return
    drawn, remaining = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)), iter(styles)
    for name in header:
        drawn.add_column(literal(name), overflow="fold")
    for row in rows:
        drawn.add_row(*map(literal, row), style=next(remaining, "red" if row[0] == "FAIL" else ""))
    Console(width=None if sys.stdout.isatty() else _LOG_WIDTH).print(drawn, "")


def print_json(value: Any) -> None:
    print(json.dumps(to_jsonable_python(value), indent=1, allow_nan=False))
