"""Printing in which users' and models' text stays text."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import to_jsonable_python
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvsplice.render.formats import printable
from kvsplice.render.tables import text_table
from kvsplice.render.terminal.columns import fit_columns

WIDTH = 100
_FILE_HEADING = "# "


def literal(text: object, style: str = "") -> Text:
    """Without markup, and with control characters spelled out."""
    return Text(printable(text), style)


def say(text: object = "", style: str = "", *, err: bool = False) -> None:
    """Wrapped between words. A path is never folded, nor is a file's text that opens with a comment."""
    if str(text).startswith(_FILE_HEADING):
        return verbatim(text, style, err=err)
    console, content = Console(stderr=err), literal(text, style)
    longest_path = max((cell_len(word) for word in content.plain.split() if os.sep in word), default=0)
    lines = content.wrap(console, max(min(_width(console), WIDTH), longest_path))
    verbatim("\n".join(line.plain.rstrip() for line in lines), style, err=err)


def verbatim(text: object, style: str = "", *, err: bool = False) -> None:
    """Unwrapped, for a file's contents, and for a path or a command that will be copied."""
    Console(stderr=err).print(literal(text, style), soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], styles: Iterable[str] = ()) -> None:
    header, texts = text_table([printable(name) for name in header], ([*map(printable, row)] for row in rows))
    if not texts:
        return
    console, remaining = Console(width=_width(Console())), iter(styles)
    row_styles = [next(remaining, "red" if row[0] == "FAIL" else "") for row in texts]
    for widths in fit_columns(header, texts, console.width):
        drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for index, width in widths.items():
            drawn.add_column(Text(header[index]), overflow="fold", width=width)
        for row, style in zip(texts, row_styles, strict=True):
            drawn.add_row(*(Text(row[index]) for index in widths), style=style)
        console.print(drawn, "")


def _width(console: Console) -> int:
    return console.width if console.is_terminal else WIDTH


def print_json(value: Any) -> None:
    print(json.dumps(to_jsonable_python(value), indent=1, allow_nan=False))
