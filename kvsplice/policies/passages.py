"""Cache-reuse policies. Each takes a conversation that is in a cache to the one that answers the next request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Set
from dataclasses import dataclass, field, replace

from rapidfuzz.distance import Prefix

from kvsplice.conversation.alignment import TokenBlock
from kvsplice.conversation.conversation import Conversation
from kvsplice.conversation.history import first_new_message
from kvsplice.conversation.layout import Layout
from kvsplice.conversation.messages import Prompt
from kvsplice.conversation.places import position_map, shifted
from kvsplice.conversation.transcript import Transcript
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.staleness import fresh_length
from kvsplice.interventions.states import Carry, Ids, Span, State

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

    conversation: Conversation = field(compare=False)
    state: State
    """The conversation's, up to the end of its generation prompt."""
    stale: list[tuple[int, int]]
    """The positions that the cache has left with other K/V than the request's own, as (start, end) pairs."""
    reused: int
    """How many of its tokens come from the cache, the common prefix included: a server's cached-token count."""


def size_of(policy: str, kind: str) -> int | None:
    """The N of `kind:N`, or None for a policy of another kind."""
    match = re.fullmatch(rf"{re.escape(kind)}:([0-9]{{1,6}})", policy)
    return int(match[1]) if match else None


def window_of(policy: str) -> int | None:
    """How many tokens a policy recomputes after each edit, if it is of that kind."""
    return 0 if policy == KEEP_DOWNSTREAM else size_of(policy, WINDOW)


def read_policies(texts: Iterable[str]) -> list[str]:
    """Names, which may be joined by commas. The reference always comes first."""
    policies = [RECOMPUTE, *(read_policy(name) for text in texts for name in text.split(","))]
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
        require_meaning(policy, model)
    return policies


def require_meaning(policy: str, model: Architecture) -> None:
    if obstacle := obstacle_to(policy, model):
        raise KvspliceError(f"The policy {policy} cannot be simulated: {obstacle}.")


def is_switched_off(policy: str, model: Architecture) -> bool:
    """llama.cpp moves no K/V on a model with a sliding window or chunks, unless it is run with `--swa-full`."""
    return size_of(policy, LLAMA_CPP) is not None and bool(model.masking["window"] or model.masking["chunk"])


def serve(policy: str, transcript: Transcript, cache: Conversation | None = None, *, rotate: bool = True) -> Served:
    """What a server with this policy would answer the transcript's request from.

    Args:
        cache: what the server holds. By default it is the transcript's cached side, computed afresh.
        rotate: whether keys that land at another position are rotated for it.
    """
    cache = cache or Conversation.of(transcript.cached_layout)
    layout, state = _answered_from(policy, transcript, cache, rotate)
    conversation = Conversation.of(layout, replace(state, ids=layout.ids))
    if policy == RECOMPUTE:
        return Served(conversation, state, [], 0)

    prefix = _common_prefix(cache.state.ids, state.ids)
    moved = [span.indices for span in state.spans if span.start >= prefix]
    # Under keep-all, the tokens themselves part from the request's.
    right = min(fresh_length(state.holders), _common_prefix(state.ids, transcript.visible))
    stale = [range(right, len(state.ids))] if state.carries else [range(right, prefix), *moved]
    reused = prefix + sum(map(len, moved))
    return Served(conversation, state, [(part.start, part.stop) for part in stale if part], reused)


def served_from(
    cache: Conversation, request: Prompt, policy: str, new_from: int | None, *, rotate: bool
) -> Conversation:
    """What `serve` gives for a request that meets `cache`. By default, which of its messages are new is inferred."""
    if cache.layout.pending:
        cache = cache.then([])
    if new_from is None:
        new_from = first_new_message(cache.layout.messages, request.messages)
    transcript = Transcript.between(cache.layout, request, new_from)
    return serve(policy, transcript, cache.continued_as(transcript.cached_layout), rotate=rotate).conversation


def cache_left(policy: str, served: Served, earlier: Transcript, later: Transcript) -> Conversation | None:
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
    if kept <= served.stale[0][0]:
        return None
    state, layout = served.state.prefix(kept).then(reply), later.cached_layout
    alike = Prefix.similarity(state.ids, layout.ids)
    places = tuple(place if place is not None and place.stop <= alike else None for place in layout.places)
    return Conversation.of(replace(layout, ids=state.ids, places=places), state)


def _answered_from(policy: str, transcript: Transcript, cache: Conversation, rotate: bool) -> tuple[Layout, State]:
    """The tokens that the model is given, and their K/V."""
    held, visible = cache.state, transcript.visible
    only_adds = visible[: len(held.ids)] == held.ids
    if policy == RECOMPUTE:
        return transcript.visible_layout, State(visible)
    if policy == PREFIX or only_adds:
        return transcript.visible_layout, _reusing(held, visible, [], rotate)
    if policy == KEEP_ALL:
        return _with_new_turns(cache.layout, transcript), held.then(transcript.new_turns)
    if policy == KEEP_RECURRENT:
        return transcript.visible_layout, _not_rewound(held, transcript)
    if policy == NOTE:
        return _with_note(transcript, _reusing(held, visible, _kept(KEEP_DOWNSTREAM, transcript), rotate))
    # llama.cpp has no setting that leaves moved keys at their old positions.
    rotate = rotate or _least_match(policy) is not None
    return transcript.visible_layout, _reusing(held, visible, _kept(policy, transcript), rotate)


def _reusing(held: State, visible: Ids, blocks: Iterable[TokenBlock], rotate: bool) -> State:
    """`visible`, whose common prefix with the cache and whose `blocks` take the cache's K/V."""
    prefix = _common_prefix(held.ids, visible)
    # A fresh prefix is left to be computed, so that states which differ in nothing are equal.
    start = held.prefix(prefix) if held.holders[:prefix].any() else State(visible[:prefix])
    spans = [Span(block.visible, block.length, held, block.cached, rotate=rotate) for block in blocks if block.length]
    return State(visible, (*start.spans, *spans), carries=start.carries)


def _common_prefix(cached: Ids, request: Ids) -> int:
    """A request's last token is always computed, for its logits."""
    return min(Prefix.similarity(cached, request), len(request) - 1)


def _with_new_turns(held: Layout, transcript: Transcript) -> Layout:
    """The cached conversation, with only the request's new messages added."""
    request, first_new = transcript.visible_layout, transcript.new_from
    ids = held.ids + transcript.new_turns
    places = held.places + shifted(request.places[first_new:], len(held.ids) - transcript.new_start)
    prompt = held.prompt.with_messages([*held.messages, *request.messages[first_new:]])
    return replace(held, prompt=prompt, ids=ids[:-1], places=places, last_token=ids[-1:])


def _not_rewound(held: State, transcript: Transcript) -> State:
    """K/V are cut back to the common prefix, and all after it is encoded on the state in which the cache ended."""
    prefix = _common_prefix(held.ids, transcript.visible)
    # A reply only ever replaces what follows the body, so nothing goes back to a state from before such an edit.
    earlier_carries = () if prefix < transcript.body else held.prefix(prefix).carries
    spans = (Span(0, prefix, held, 0),) if held.holders[:prefix].any() else ()
    return State(transcript.visible, spans, carries=(*earlier_carries, Carry(prefix, held)))


def _with_note(transcript: Transcript, unrepaired: State) -> tuple[Layout, State]:
    """All from the note on is computed. Where nothing before it is stale, there is nothing to repair."""
    noted = transcript.noted_layout
    ids = noted.ids + noted.last_token
    kept = unrepaired.prefix(_common_prefix(transcript.visible, ids))
    if not kept.holders.any():
        return transcript.visible_layout, State(transcript.visible)
    return noted, kept.then(ids[len(kept.ids) :])


def read_policy(text: str) -> str:
    name = text.replace(" ", "").lower()
    if name in NAMED:
        return name
    for kind in SIZED:
        if (size := size_of(name, kind)) is not None:
            return f"{kind}:{size}"
    raise KvspliceError(f"Unknown policy {name!r}: use {', '.join(NAMED)}, window:N, llama.cpp:N or chunks:K.")


def _kept(policy: str, transcript: Transcript) -> list[TokenBlock]:
    """The visible tokens after the common prefix whose K/V come from the cache."""
    only_adds = transcript.visible[: len(transcript.cached)] == transcript.cached
    if only_adds or is_switched_off(policy, transcript.chat.checkpoint.architecture):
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
