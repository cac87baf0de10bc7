"""Pairs the items of two sequences in order, in time that grows only with their length."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

# Where both sides have more candidates than this, only those this near a diagonal are compared.
_REACH = 12

Pairs = list[tuple[int, int]]


class _Chain(NamedTuple):
    """Pairs in order: the last of them, the gain of all, and the chain before the last."""

    row: int
    column: int
    total: int
    before: _Chain | None


def pair_identical(ours: Sequence[Hashable], theirs: Sequence[Hashable], weight: Callable[[int], int]) -> Pairs:
    """The pairs of equal items whose weights sum highest. `weight` takes an index of `ours`."""

    def chain(groups: Iterable[tuple[list[int], list[int]]]) -> Pairs:
        gains = {
            (rows[i], columns[j]): weight(rows[i])
            for rows, columns in groups
            for i, j in _candidates(len(rows), len(columns))
        }
        return _heaviest_chain(gains, len(ours) + len(theirs))

    def places(rows: range, columns: range) -> list[tuple[list[int], list[int]]]:
        """For each distinct item, where it stands on each side."""
        found: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for row in rows:
            found[ours[row]][0].append(row)
        for column in columns:
            found[theirs[column]][1].append(column)
        return list(found.values())

    # An item that recurs often, such as "OK.", says little about where it belongs, so it only fills the gaps.
    groups = places(range(len(ours)), range(len(theirs)))
    anchors = chain(group for group in groups if min(map(len, group)) <= _REACH)
    filling = [pair for gap in between(anchors, len(ours), len(theirs)) for pair in chain(places(*gap))]
    return sorted(anchors + filling)


def pair_similar(rows: range, columns: range, gain: Callable[[int, int], int]) -> Pairs:
    """The pairs of positive gain whose gains sum highest."""
    pairs = ((rows[i], columns[j]) for i, j in _candidates(len(rows), len(columns)))
    return _heaviest_chain({pair: gain(*pair) for pair in pairs}, rows.stop + columns.stop)


def between(pairs: Iterable[tuple[int, int]], rows: int, columns: int) -> Iterator[tuple[range, range]]:
    """Each stretch that the pairs leave out, on both sides. One side of it may be empty."""
    for (row, column), (next_row, next_column) in pairwise([(-1, -1), *pairs, (rows, columns)]):
        ours, theirs = range(row + 1, next_row), range(column + 1, next_column)
        if ours or theirs:
            yield ours, theirs


def _candidates(rows: int, columns: int) -> Iterator[tuple[int, int]]:
    """Every pair, or between long sides those that are nearly level, counting from the start or from the end."""
    for row in range(rows):
        near: Iterable[int] = range(columns)
        if min(rows, columns) > _REACH:
            levels = (row, row + columns - rows)
            near = {column for level in levels for column in range(level - _REACH, level + _REACH + 1)}
        yield from ((row, column) for column in near if 0 <= column < columns)


def _heaviest_chain(gains: dict[tuple[int, int], int], length: int) -> Pairs:
    """Among chains of equal gain, the earliest."""
    # Scaled so that lateness only ever breaks ties.
    scale = length**2
    # The best chain so far that ends by each column. Columns and totals both rise along it.
    best = [_Chain(-1, -1, 0, None)]
    # A row is taken from right to left, so that no chain holds it twice.
    for row, column in sorted((pair for pair in gains if gains[pair] > 0), key=lambda pair: (pair[0], -pair[1])):
        start = end = bisect_left(best, column, key=lambda chain: chain.column)
        total = best[start - 1].total + scale * gains[row, column] - row - column
        if start < len(best) and best[start].column == column and best[start].total >= total:
            continue
        while end < len(best) and best[end].total <= total:
            end += 1
        best[start:end] = [_Chain(row, column, total, best[start - 1])]
    pairs, chain = [], best[-1]
    while chain.before:
        pairs.append((chain.row, chain.column))
        chain = chain.before
    return pairs[::-1]
