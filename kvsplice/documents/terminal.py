"""Renders documents in a terminal. Users' and models' text stays text, and no word or figure is broken."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_jsonable_python
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvsplice.documents.document import Block, Details, Document, Finding, Passage, Script, Sentence, TextTable
from kvsplice.documents.formats import printable

WIDTH = 100
_STYLES = {
    "heading": "bold",
    "answer": "bold",
    "against": "yellow",
    "caution": "yellow",
    "alarm": "bold red",
    "note": "dim",
}
_ROW_STYLES = {"stale": "bold yellow", "fail": "red", "published": "dim"}

GAP = 2
# A longer word is folded, so that it cannot push the other columns away.
_LONGEST_WORD = 24
_MOST_KEYS = 2


def literal(text: object, style: str = "") -> Text:
    """Without markup, and with control characters spelled out."""
    return Text(printable(text), style)


def say(text: object = "", style: str = "", *, err: bool = False) -> None:
    """Wrapped between words. A path is never folded."""
    console, content = Console(stderr=err), literal(text, style)
    longest_path = max((cell_len(word) for word in content.plain.split() if os.sep in word), default=0)
    lines = content.wrap(console, max(min(_width(console), WIDTH), longest_path))
    verbatim("\n".join(line.plain.rstrip() for line in lines), style, err=err)


def verbatim(text: object, style: str = "", *, err: bool = False) -> None:
    """Unwrapped, for a file's contents, and for a path or a command that will be copied."""
    Console(stderr=err).print(literal(text, style), soft_wrap=True)


def print_document(document: Document, *, verbose: bool = False) -> None:
    if document.subject:
        say(f"\n{document.subject[0].upper()}{document.subject[1:]}\n", "bold")
    print_blocks(*document.blocks, verbose=verbose)


def print_blocks(*blocks: Block, verbose: bool = False, err: bool = False) -> None:
    for block in blocks:
        match block:
            case Sentence(text, style):
                say(text, _STYLES.get(style, ""), err=err)
            case TextTable():
                for part in block.narrow or [block]:
                    _print_table(part)
            case Finding(tone, lines):
                for text, style in lines:
                    say(text, "yellow" if style == "answer" and tone != "finding" else _STYLES.get(style, ""))
                say()
            case Details(summary, inner) if verbose:
                say(f"{summary}\n", "bold")
                print_blocks(*inner, verbose=True)
            case Script(text):
                verbatim(f"{text}\n")
            case Passage(stretches):
                drawn = (
                    literal(f"⟦{text}⟧", "black on yellow") if stale else literal(text) for text, stale in stretches
                )
                Console().print(Text.assemble(*drawn), width=min(_width(Console()), WIDTH))


def _print_table(table: TextTable) -> None:
    if not table.rows:
        return
    header, *texts = ([*map(printable, row)] for row in (table.header, *table.rows))
    console = Console(width=_width(Console()))
    for widths in fit_columns(header, texts, console.width):
        drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for index, width in widths.items():
            drawn.add_column(Text(header[index]), overflow="fold", width=width)
        for row, kind in zip(texts, table.row_kinds, strict=True):
            drawn.add_row(*(Text(row[index]) for index in widths), style=_ROW_STYLES.get(kind, ""))
        console.print(drawn, "")


def _width(console: Console) -> int:
    return console.width if console.is_terminal else WIDTH


def print_json(value: Any) -> None:
    print(json.dumps(to_jsonable_python(value), indent=1, allow_nan=False))


def fit_columns(header: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> list[dict[int, int]]:
    """For each part of the table, the width of each of its columns, by index.

    A table that is too wide even when wrapped comes in several parts, which repeat the columns that name a row.
    """
    columns = list(zip(header, *rows, strict=True))
    widest = [max(1, *(cell_len(line) for cell in column for line in cell.split("\n"))) for column in columns]
    words = [max((cell_len(word) for cell in column for word in cell.split()), default=1) for column in columns]
    least = [min(word, _LONGEST_WORD) for word in words]
    keys = list(range(1 if len({row[0] for row in rows}) == len(rows) else min(_MOST_KEYS, len(header))))
    parts = [list(keys)]
    for index in range(len(keys), len(header)):
        if parts[-1] != keys and _total([least[column] for column in (*parts[-1], index)]) > width:
            parts.append(list(keys))
        parts[-1].append(index)
    return [_narrowed({index: min(widest[index], width) for index in part}, least, width) for part in parts]


def _narrowed(widths: dict[int, int], least: Sequence[int], width: int) -> dict[int, int]:
    while _total(list(widths.values())) > width and max(widths.values()) > 1:
        can_wrap = [index for index in widths if widths[index] > least[index]]
        widths[max(can_wrap or widths, key=widths.__getitem__)] -= 1
    return widths


def _total(widths: Sequence[int]) -> int:
    return sum(widths) + GAP * (len(widths) - 1)
