"""The way from a stored case's cached text to its visible one, in whole words and numbers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Literal

from kvsplice.audit.rows import CaseRow
from kvsplice.beds.core.classify import is_boundary

Shared = tuple[int, int, int]
"""A stretch that both sides hold: its cached start, its visible start and its length."""


@dataclass(frozen=True)
class DiffPart:
    kind: Literal["unchanged", "removed", "added"]
    text: str


def case_diff(case: CaseRow) -> list[DiffPart]:
    return _diff(case.cached_tokens or case.keep_all_tokens, case.visible_tokens, case.unchanged)


def _diff(cached_tokens: Sequence[str], visible_tokens: Sequence[str], shared: Sequence[Shared]) -> list[DiffPart]:
    cached, visible = "".join(cached_tokens), "".join(visible_tokens)
    old, new = ([0, *accumulate(map(len, tokens))] for tokens in (cached_tokens, visible_tokens))
    in_characters = [
        (old[at], new[to], new[to + length] - new[to])
        for block in shared
        for at, to, length in _spelled_alike(cached_tokens, visible_tokens, block)
    ]
    parts, in_cached, in_visible = [], 0, 0
    for at, to, length in [*_in_whole_words(cached, visible, in_characters), (len(cached), len(visible), 0)]:
        parts += [DiffPart("removed", cached[in_cached:at]), DiffPart("added", visible[in_visible:to])]
        in_cached, in_visible = at + length, to + length
        parts.append(DiffPart("unchanged", visible[to:in_visible]))
    return [part for part in parts if part.text]


def _spelled_alike(cached: Sequence[str], visible: Sequence[str], block: Shared) -> Iterator[Shared]:
    """A token may hold part of a character, so the same token at the edge of an edit need not be the same text."""
    at, to, length = block
    for alike, run in groupby(range(length), lambda index: cached[at + index] == visible[to + index]):
        indices = list(run)
        if alike:
            yield at + indices[0], to + indices[0], len(indices)


def _in_whole_words(cached: str, visible: str, shared: Sequence[Shared]) -> Iterator[Shared]:
    """1250 and 840 end in the same token, which belongs to the edit all the same."""
    for at, to, length in shared:
        start, end = 0, length
        while start < end and not (is_boundary(cached, at + start) and is_boundary(visible, to + start)):
            start += 1
        while start < end and not (is_boundary(cached, at + end) and is_boundary(visible, to + end)):
            end -= 1
        if start < end:
            yield at + start, to + start, end - start
