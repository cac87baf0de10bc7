"""Which visible tokens are unchanged tokens of the cache: turn by turn, then token by token."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rapidfuzz.distance import LCSseq, Postfix, Prefix

from kvsplice.interventions.states import Ids

# Inside an edit, a shorter match is taken for chance: "the", or a comma.
MIN_RUN = 4
# A turn that keeps this share of its words is the same turn, edited.
SAME_TURN_SHARE = 0.5

# Where both sides have more candidates than this, only those this near a diagonal are compared.
_REACH = 12
Pairs = list[tuple[int, int]]


class TokenBlock(NamedTuple):
    """A stretch that the cache and the transcript share.

    Its `length` tokens stand at `cached` in the cache and at `visible` in the transcript.
    """

    cached: int
    visible: int
    length: int

    @property
    def cached_end(self) -> int:
        return self.cached + self.length

    @property
    def visible_end(self) -> int:
        return self.visible + self.length

    def within(self, start: int, end: int) -> TokenBlock:
        """The part of this block between two visible positions, which may be empty."""
        skipped = min(max(0, start - self.visible), self.length)
        length = max(0, min(self.visible_end, end) - self.visible - skipped)
        return TokenBlock(self.cached + skipped, self.visible + skipped, length)

    def after(self, count: int) -> TokenBlock:
        """This block without its first `count` tokens."""
        return self.within(self.visible + count, self.visible_end)

    def from_position(self, start: int) -> TokenBlock:
        """The part of this block that lies at or after `start` on both sides."""
        return self.after(max(0, start - self.visible, start - self.cached))


class Pair(NamedTuple):
    """A cached turn, the visible turn that it became, and their matching tokens."""

    cached: range
    visible: range
    blocks: list[TokenBlock]


def pair_turns(
    cached: Ids,
    visible: Ids,
    cached_turns: Sequence[range],
    visible_turns: Sequence[range],
    allowed: Callable[[Pair], bool] = lambda pair: True,
) -> list[Pair]:
    """Identical turns are paired first. Between them, the `allowed` pairs that match most tokens."""
    ours = [cached[turn.start : turn.stop] for turn in cached_turns]
    theirs = [visible[turn.start : turn.stop] for turn in visible_turns]

    def pair(i: int, j: int) -> Pair:
        here, there = cached_turns[i], visible_turns[j]
        found = match_tokens(ours[i], theirs[j])
        return Pair(here, there, [TokenBlock(here.start + b.cached, there.start + b.visible, b.length) for b in found])

    def gain(i: int, j: int) -> int:
        candidate = pair(i, j)
        return sum(block.length for block in candidate.blocks) if allowed(candidate) else 0

    identical = pair_identical(ours, theirs, lambda i: len(ours[i]))
    unpaired = between(identical, len(ours), len(theirs))
    edited = [found for rows, columns in unpaired for found in pair_similar(rows, columns, gain)]
    return [pair(i, j) for i, j in sorted(identical + edited)]


def match_tokens(cached: Ids, visible: Ids) -> list[TokenBlock]:
    """The common start and end, and between them the common runs of at least `MIN_RUN` tokens."""
    head = Prefix.similarity(cached, visible)
    tail = Postfix.similarity(cached[head:], visible[head:])
    last = TokenBlock(len(cached) - tail, len(visible) - tail, tail)
    runs = LCSseq.opcodes(cached[head : last.cached], visible[head : last.visible]).as_matching_blocks()
    seeds = [TokenBlock(head + run.a, head + run.b, run.size) for run in runs if run.size >= MIN_RUN]
    blocks = [TokenBlock(0, 0, head)]
    # A subsequence may spend a run's edge tokens on chance matches, so each run grows back over them.
    for seed, after in pairwise([*seeds, last]):
        before = blocks[-1]
        left = Postfix.similarity(cached[before.cached_end : seed.cached], visible[before.visible_end : seed.visible])
        right = Prefix.similarity(cached[seed.cached_end : after.cached], visible[seed.visible_end : after.visible])
        blocks.append(TokenBlock(seed.cached - left, seed.visible - left, left + seed.length + right))
    return joined([*blocks, last])


def joined(blocks: Sequence[TokenBlock]) -> list[TokenBlock]:
    """Without empty blocks, and with touching ones merged, so that an edit precedes each but the first."""
    merged: list[TokenBlock] = []
    for block in blocks:
        if merged and (merged[-1].cached_end, merged[-1].visible_end) == (block.cached, block.visible):
            merged[-1] = merged[-1]._replace(length=merged[-1].length + block.length)
        elif block.length:
            merged.append(block)
    return merged


def gaps(blocks: Sequence[TokenBlock], cached_length: int, visible_length: int) -> Iterator[tuple[range, range]]:
    """What lies between the blocks, in the cache and in the transcript."""
    for before, after in pairwise([TokenBlock(0, 0, 0), *blocks, TokenBlock(cached_length, visible_length, 0)]):
        ours, theirs = range(before.cached_end, after.cached), range(before.visible_end, after.visible)
        if ours or theirs:
            yield ours, theirs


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
