"""Which visible tokens are unchanged tokens of the cache: turn by turn, then token by token."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rapidfuzz.distance import LCSseq, Postfix, Prefix

from kvsplice.audit.pairing import between, pair_identical, pair_similar
from kvsplice.interventions.states import Ids

# Inside an edit, a shorter match is taken for chance: "the", or a comma.
MIN_RUN = 4
# A turn that keeps this share of its words is the same turn, edited.
SAME_TURN_SHARE = 0.5


class Block(NamedTuple):
    """`length` tokens that stand at `cached` in the cache and at `visible` in the transcript."""

    cached: int
    visible: int
    length: int

    @property
    def cached_end(self) -> int:
        return self.cached + self.length

    @property
    def visible_end(self) -> int:
        return self.visible + self.length

    def within(self, start: int, end: int) -> Block:
        """The part of this block between two visible positions, which may be empty."""
        skipped = min(max(0, start - self.visible), self.length)
        length = max(0, min(self.visible_end, end) - self.visible - skipped)
        return Block(self.cached + skipped, self.visible + skipped, length)

    def after(self, count: int) -> Block:
        """This block without its first `count` tokens."""
        return self.within(self.visible + count, self.visible_end)

    def from_position(self, start: int) -> Block:
        """The part of this block that lies at or after `start` on both sides."""
        return self.after(max(0, start - self.visible, start - self.cached))


class Pair(NamedTuple):
    """A cached turn, the visible turn that it became, and their matching tokens."""

    cached: range
    visible: range
    blocks: list[Block]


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
        return Pair(here, there, [Block(here.start + b.cached, there.start + b.visible, b.length) for b in found])

    def gain(i: int, j: int) -> int:
        candidate = pair(i, j)
        return sum(block.length for block in candidate.blocks) if allowed(candidate) else 0

    identical = pair_identical(ours, theirs, lambda i: len(ours[i]))
    unpaired = between(identical, len(ours), len(theirs))
    edited = [found for rows, columns in unpaired for found in pair_similar(rows, columns, gain)]
    return [pair(i, j) for i, j in sorted(identical + edited)]


def match_tokens(cached: Ids, visible: Ids) -> list[Block]:
    """The common start and end, and between them the common runs of at least `MIN_RUN` tokens."""
    head = Prefix.similarity(cached, visible)
    tail = Postfix.similarity(cached[head:], visible[head:])
    last = Block(len(cached) - tail, len(visible) - tail, tail)
    runs = LCSseq.opcodes(cached[head : last.cached], visible[head : last.visible]).as_matching_blocks()
    seeds = [Block(head + run.a, head + run.b, run.size) for run in runs if run.size >= MIN_RUN]
    blocks = [Block(0, 0, head)]
    # A subsequence may spend a run's edge tokens on chance matches, so each run grows back over them.
    for seed, after in pairwise([*seeds, last]):
        before = blocks[-1]
        left = Postfix.similarity(cached[before.cached_end : seed.cached], visible[before.visible_end : seed.visible])
        right = Prefix.similarity(cached[seed.cached_end : after.cached], visible[seed.visible_end : after.visible])
        blocks.append(Block(seed.cached - left, seed.visible - left, left + seed.length + right))
    return joined([*blocks, last])


def joined(blocks: Sequence[Block]) -> list[Block]:
    """Without empty blocks, and with touching ones merged, so that an edit precedes each but the first."""
    merged: list[Block] = []
    for block in blocks:
        if merged and (merged[-1].cached_end, merged[-1].visible_end) == (block.cached, block.visible):
            merged[-1] = merged[-1]._replace(length=merged[-1].length + block.length)
        elif block.length:
            merged.append(block)
    return merged


def gaps(blocks: Sequence[Block], cached_length: int, visible_length: int) -> Iterator[tuple[range, range]]:
    """What lies between the blocks, in the cache and in the transcript."""
    for before, after in pairwise([Block(0, 0, 0), *blocks, Block(cached_length, visible_length, 0)]):
        ours, theirs = range(before.cached_end, after.cached), range(before.visible_end, after.visible)
        if ours or theirs:
            yield ours, theirs
