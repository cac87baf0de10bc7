"""Tables of text, which the terminal, the report and Markdown all show alike."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvsplice.render.formats import printable


class TextTable(NamedTuple):
    header: Sequence[str]
    rows: list[list[str]]


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> TextTable:
    """Columns that are empty throughout are left out."""
    cells = [[str(cell) for cell in row] for row in rows]
    used = [index for index in range(len(header)) if any(row[index] for row in cells)]
    return TextTable([header[index] for index in used], [[row[index] for index in used] for row in cells])


def as_markdown(table: TextTable) -> str:
    def line(cells: Sequence[str]) -> str:
        # An underscore inside a word, and brackets that no link follows, are plain text already.
        texts = (printable(" ".join(cell.split())) for cell in cells)
        escaped = (re.sub(r"[\\`*|<>&~$]|(?<=\])\(|\b_|_\b", r"\\\g<0>", text) for text in texts)
        return f"| {' | '.join(escaped)} |\n"

    return line(table.header) + "|---" * len(table.header) + "|\n" + "".join(map(line, table.rows))
