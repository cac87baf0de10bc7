"""Fits a table to a width, without breaking a word or a figure."""

from __future__ import annotations

from collections.abc import Sequence

from rich.cells import cell_len

GAP = 2
# A longer word is folded, so that it cannot push the other columns away.
_LONGEST_WORD = 24
_MOST_KEYS = 2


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
