"""The rules by which servers find cached tokens to reuse beyond the common prefix. They see token ids alone."""

from __future__ import annotations

from collections.abc import Set

from rapidfuzz.distance import Prefix

from kvsplice.audit.alignment import Block
from kvsplice.interventions.states import Ids

# A shorter match is a stock phrase, which no retrieval cache would hold as a passage.
MIN_PASSAGE = 8


def llama_cpp_reuse(cached: Ids, prompt: Ids, least: int) -> list[Block]:
    """What `llama-server --cache-reuse least` moves into place after the common prefix.

    It looks ahead in the cache for the prompt's next `least` tokens, and never looks ahead in the prompt. So it
    skips deletions, and stops for good at the first new token. The last token is always evaluated, for its logits.
    """
    cache, wanted = _searchable(cached), _searchable(prompt)
    in_cache = in_prompt = Prefix.similarity(cached, prompt)
    blocks = []
    while least and in_prompt + least <= len(prompt):
        in_cache = cache.find(wanted[in_prompt : in_prompt + least], in_cache)
        if in_cache < 0:
            break
        block = _match_at(cached, prompt, in_cache, in_prompt)
        blocks.append(block.within(0, len(prompt) - 1))
        in_cache, in_prompt = block.cached_end, block.visible_end
    return blocks


def moved_passages(cached: Ids, prompt: Ids, markup: Set[int]) -> list[Block]:
    """After the common prefix, the longest stretches that stand anywhere in the cache, in any order.

    A passage has at least `MIN_PASSAGE` tokens beside the template's `markup`.
    """
    cache, wanted = _searchable(cached), _searchable(prompt)
    openings = {cache[start : start + MIN_PASSAGE] for start in range(len(cache) - MIN_PASSAGE + 1)}
    position, passages = Prefix.similarity(cached, prompt), []
    while position < len(prompt):
        longest = Block(0, position, 0)
        if wanted[position : position + MIN_PASSAGE] in openings:
            while longest.visible_end < len(prompt):
                found = cache.find(wanted[position : longest.visible_end + 1], longest.cached)
                if found < 0:
                    break
                longest = _match_at(cached, prompt, found, position)
        if sum(token not in markup for token in prompt[position : longest.visible_end]) >= MIN_PASSAGE:
            passages.append(longest)
            position = longest.visible_end
        else:
            position += 1
    return passages


def _searchable(ids: Ids) -> str:
    """A character for each token, so that `str.find` does the searching."""
    return "".join(map(chr, ids))


def _match_at(cached: Ids, prompt: Ids, in_cache: int, in_prompt: int) -> Block:
    length, most = 0, min(len(cached) - in_cache, len(prompt) - in_prompt)
    while length < most and cached[in_cache + length] == prompt[in_prompt + length]:
        length += 1
    return Block(in_cache, in_prompt, length)
