"""Cache-reuse policies, each a way to write a state."""

from __future__ import annotations

import re
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from rapidfuzz.distance import Prefix

from kvsplice.conversation.alignment import TokenBlock
from kvsplice.conversation.rendering import position_map
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.states import Carry, Ids, Span, State

if TYPE_CHECKING:
    from kvsplice.conversation.transcript import Transcript

RECOMPUTE = "recompute"
PREFIX = "prefix"
KEEP_ALL = "keep-all"
KEEP_DOWNSTREAM = "keep-downstream"
KEEP_REPLIES = "keep-replies"
KEEP_RECURRENT = "keep-recurrent"
NOTE = "note"
NAMED = (RECOMPUTE, PREFIX, KEEP_ALL, KEEP_DOWNSTREAM, KEEP_REPLIES, KEEP_RECURRENT, NOTE)
# These never keep a stale token.
EXACT = (RECOMPUTE, PREFIX)
# These take a number of tokens after a colon.
SIZED = WINDOW, LLAMA_CPP, SWA_FULL, CHUNKS = ("window", "llama.cpp", "llama.cpp-swa-full", "chunks")

# What servers run: vLLM's and SGLang's rule, llama.cpp's at a small size and at that of its presets, and LMCache's.
DEFAULT_POLICIES = (PREFIX, f"{LLAMA_CPP}:16", f"{LLAMA_CPP}:256", f"{CHUNKS}:16", KEEP_RECURRENT)
MAX_POLICIES = 64

# A shorter match is a stock phrase, which no retrieval cache would hold as a passage.
MIN_PASSAGE = 8


@dataclass(frozen=True)
class Served:
    """What a server with some policy would answer from."""

    state: State
    stale: list[tuple[int, int]]
    """The state's stale positions, as (start, end) pairs."""
    reused: int
    """How many of its tokens come from the cache, the common prefix included: a server's cached-token count."""


class Cache(NamedTuple):
    """What a server holds when a request arrives."""

    state: State
    right: int
    """How many of its first tokens hold the K/V that they would have if it were encoded afresh."""


def size_of(policy: str, kind: str) -> int | None:
    """The N of `kind:N`, or None for a policy of another kind."""
    match = re.fullmatch(rf"{re.escape(kind)}:([0-9]{{1,6}})", policy)
    return int(match[1]) if match else None


def window_of(policy: str) -> int | None:
    """How many tokens a policy recomputes after each edit, if it is of that kind."""
    return 0 if policy == KEEP_DOWNSTREAM else size_of(policy, WINDOW)


def read_policies(texts: Iterable[str]) -> list[str]:
    """Names, which may be joined by commas. The reference always comes first."""
    policies = [RECOMPUTE, *(_read_policy(name) for text in texts for name in text.split(","))]
    if len(policies) > MAX_POLICIES:
        raise KvspliceError(f"That is more than the limit of {MAX_POLICIES} policies.")
    return list(dict.fromkeys(policies))


def policy_order(policy: str) -> tuple[int, int]:
    """A key that sorts policies by kind, and then by size."""
    kind, _, size = policy.partition(":")
    return (*NAMED, *SIZED, kind).index(kind), int(size) if size.isdecimal() else 0


def obstacle_to(policy: str, model: Architecture) -> str:
    """Why the policy has no meaning on this model, if it has none."""
    if policy == KEEP_RECURRENT and not model.mixers:
        return "this model has no recurrent layers"
    if _least_match(policy) is not None and model.mixers:
        return "llama.cpp's rule moves only keys and values, and this model also has a recurrent state"
    return ""


def policies_for(
    model: Architecture, named: Iterable[str] | None, usual: Iterable[str] = DEFAULT_POLICIES
) -> list[str]:
    """Those that were `named`, or else the `usual` ones that have a meaning on this model."""
    if named is None:
        return [policy for policy in read_policies(usual) if not obstacle_to(policy, model)]
    for policy in (policies := read_policies(named)):
        if obstacle := obstacle_to(policy, model):
            raise KvspliceError(f"The policy {policy} cannot be simulated: {obstacle}.")
    return policies


def is_switched_off(policy: str, model: Architecture) -> bool:
    """llama.cpp moves no K/V on a model with a sliding window or chunks, unless it is run with `--swa-full`."""
    return size_of(policy, LLAMA_CPP) is not None and bool(model.masking["window"] or model.masking["chunk"])


def serve(policy: str, transcript: Transcript, cache: Cache | None = None, *, rotate: bool = True) -> Served:
    """The state that a server with this policy would answer from. By default, its `cache` was encoded afresh.

    Before the first difference such a cache is right, so those tokens count as fresh under every policy.
    """
    cached, visible, prefix = transcript.cached, transcript.visible, transcript.identical
    held, right = cache or Cache(State(cached), len(cached))
    if policy in EXACT or (right == len(held.ids) and visible[:right] == held.ids):
        return Served(State(visible), [], 0 if policy == RECOMPUTE else prefix)
    if policy == KEEP_ALL:
        alike = min(Prefix.similarity(held.ids, visible), len(visible) - 1, right)
        return Served(held.then(transcript.new_turns), [(alike, len(held.ids))], len(held.ids))
    if policy == KEEP_RECURRENT:
        return _not_rewound(transcript, held, right)
    if policy == NOTE:
        return _with_note(serve(KEEP_DOWNSTREAM, transcript, cache, rotate=rotate), transcript)
    # llama.cpp has no setting that leaves moved keys at their old positions.
    rotate = rotate or _least_match(policy) is not None
    kept = [] if visible[: len(cached)] == cached else [block for block in _kept(policy, transcript) if block.length]
    spans = tuple(Span(block.visible, block.length, held, block.cached, rotate=rotate) for block in kept)
    stale = [(block.visible, block.visible_end) for block in kept]
    if right < prefix:
        spans, stale = held.prefix(prefix).spans + spans, [(right, prefix), *stale]
    return Served(State(visible, spans), stale, prefix + sum(block.length for block in kept))


def cache_left(policy: str, served: Served, earlier: Transcript, later: Transcript) -> Cache | None:
    """What `later` meets: the state that answered `earlier`, with the reply on top. None if nothing in it is stale."""
    if not served.stale:
        return None
    if policy == KEEP_ALL:
        # Its tokens are not the transcript's, but it ends in the same generation prompt.
        kept = len(served.state.ids) - (len(earlier.visible) - earlier.body)
        reply = later.cached[position_map(earlier.visible, later.cached)(earlier.body) :]
    else:
        kept = Prefix.similarity(served.state.ids, later.cached)
        reply = later.cached[kept:]
    right = served.stale[0][0]
    return Cache(served.state.prefix(kept).then(reply), right) if right < kept else None


def _not_rewound(transcript: Transcript, held: State, right: int) -> Served:
    """K/V are cut back to the common prefix, and all after it is encoded on the state in which the cache ended."""
    visible, prefix = transcript.visible, transcript.identical
    start, rewinds = held.prefix(prefix), prefix < len(held.ids)
    # A reply only ever replaces what follows the body, so nothing goes back to a state from before such an edit.
    carries = () if rewinds and prefix < transcript.body else start.carries
    carries += (Carry(prefix, held),) if rewinds else ()
    spans = (Span(0, prefix, held, 0),) if right < prefix else ()
    return Served(State(visible, spans, carries=carries), [(min(right, prefix), len(visible))], prefix)


def _with_note(served: Served, transcript: Transcript) -> Served:
    """All from the note on is fresh. Where nothing before it is stale, there is nothing to repair."""
    cut = Prefix.similarity(transcript.visible, transcript.noted)
    stale = [(start, min(end, cut)) for start, end in served.stale if start < cut]
    if not stale:
        return Served(State(transcript.visible), [], transcript.identical)
    lost = sum(end - max(start, cut) for start, end in served.stale if end > cut)
    return Served(served.state.prefix(cut).then(transcript.noted[cut:]), stale, served.reused - lost)


def _read_policy(text: str) -> str:
    name = text.replace(" ", "").lower()
    if name in NAMED:
        return name
    for kind in SIZED:
        if (size := size_of(name, kind)) is not None:
            return f"{kind}:{size}"
    raise KvspliceError(f"Unknown policy {name!r}: use {', '.join(NAMED)}, window:N, llama.cpp:N or chunks:K.")


def _kept(policy: str, transcript: Transcript) -> list[TokenBlock]:
    """The visible tokens after the common prefix whose K/V come from the cache."""
    if is_switched_off(policy, transcript.chat.checkpoint.architecture):
        return []
    if (least := _least_match(policy)) is not None:
        return llama_cpp_reuse(transcript.cached, transcript.visible, least)
    if (recomputed := size_of(policy, CHUNKS)) is not None:
        passages = moved_passages(transcript.cached, transcript.visible[: transcript.body], transcript.markup)
        return [passage.after(recomputed) for passage in passages]
    if policy == KEEP_REPLIES:
        return _inside(transcript.downstream, transcript.replies)
    return [block.after(window_of(policy) or 0) for block in transcript.downstream]


def _least_match(policy: str) -> int | None:
    """The N of either of llama.cpp's policies."""
    return next((size for kind in (LLAMA_CPP, SWA_FULL) if (size := size_of(policy, kind)) is not None), None)


def _inside(blocks: list[TokenBlock], stretches: list[range]) -> list[TokenBlock]:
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


def _searchable(ids: Ids) -> str:
    """A character for each token, so that `str.find` does the searching."""
    return "".join(map(chr, ids))


def _match_at(cached: Ids, prompt: Ids, in_cache: int, in_prompt: int) -> TokenBlock:
    length, most = 0, min(len(cached) - in_cache, len(prompt) - in_prompt)
    while length < most and cached[in_cache + length] == prompt[in_prompt + length]:
        length += 1
    return TokenBlock(in_cache, in_prompt, length)
