"""Ways of finding the stretches of a request that a cache holds, wherever they stand in it."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Set
from itertools import accumulate, pairwise

from rapidfuzz.distance import Prefix

from kvsplice.conversation.alignment import TokenBlock, match_tokens
from kvsplice.conversation.layout import Layout
from kvsplice.interventions.states import Ids

# A shorter match is a stock phrase, which no retrieval cache would hold as a passage.
MIN_PASSAGE = 8
BLANK_LINE = re.compile(r"\n\s*\n")


def blocks_inside(blocks: list[TokenBlock], stretches: list[range]) -> list[TokenBlock]:
    """The parts of `blocks` that lie in `stretches`. Both are in visible order."""
    parts, block, stretch = [], 0, 0
    while block < len(blocks) and stretch < len(stretches):
        parts.append(blocks[block].within(stretches[stretch].start, stretches[stretch].stop))
        if blocks[block].visible_end < stretches[stretch].stop:
            block += 1
        else:
            stretch += 1
    return parts


def llama_cpp_reuse(cached: Ids, prompt: Ids, least: int) -> list[TokenBlock]:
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


def moved_passages(cached: Ids, prompt: Ids, markup: Set[int]) -> list[TokenBlock]:
    """After the common prefix, the longest stretches that stand anywhere in the cache, in any order.

    A passage has at least `MIN_PASSAGE` tokens beside the template's `markup`.
    """
    cache, wanted = _searchable(cached), _searchable(prompt)
    openings = {cache[start : start + MIN_PASSAGE] for start in range(len(cache) - MIN_PASSAGE + 1)}
    position, passages = Prefix.similarity(cached, prompt), []
    while position < len(prompt):
        longest = TokenBlock(0, position, 0)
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


def shared_paragraphs(cached: Layout, request: Layout) -> list[TokenBlock]:
    """The request's paragraphs of at least `MIN_PASSAGE` tokens whose whole text is a paragraph of the cache."""
    held, blocks = dict(_paragraphs(cached)), []
    for text, here in _paragraphs(request):
        if there := held.get(text):
            # A token at either end may have merged with other white space in its old place.
            matches = match_tokens(cached.ids[there.start : there.stop], request.ids[here.start : here.stop])
            match = max(matches, key=lambda block: block.length, default=TokenBlock(0, 0, 0))
            if match.length >= MIN_PASSAGE:
                blocks.append(TokenBlock(there.start + match.cached, here.start + match.visible, match.length))
    return blocks


def _paragraphs(layout: Layout) -> Iterator[tuple[str, range]]:
    """Each one's text, and the tokens that lie wholly in it."""
    texts = layout.chat.pieces(layout.ids)
    whole, offsets = "".join(texts), [0, *accumulate(map(len, texts))]
    for turn in filter(None, layout.places):
        start, end = offsets[turn.start], offsets[turn.stop]
        blank_lines = [match.span() for match in BLANK_LINE.finditer(whole, start, end)]
        for (_, first), (last, _) in pairwise([(start, start), *blank_lines, (end, end)]):
            yield whole[first:last].strip(), range(bisect_left(offsets, first), bisect_right(offsets, last) - 1)


def _searchable(ids: Ids) -> str:
    """A character for each token, so that `str.find` does the searching."""
    return "".join(map(chr, ids))


def _match_at(cached: Ids, prompt: Ids, in_cache: int, in_prompt: int) -> TokenBlock:
    length, most = 0, min(len(cached) - in_cache, len(prompt) - in_prompt)
    while length < most and cached[in_cache + length] == prompt[in_prompt + length]:
        length += 1
    return TokenBlock(in_cache, in_prompt, length)
