"""What a policy is given, a cache and a request, and the state that it makes of them. None of this computes K/V."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from operator import index
from typing import TYPE_CHECKING, Any

from rapidfuzz.distance import Prefix

from kvsplice.conversation.alignment import TokenBlock
from kvsplice.conversation.conversation import Conversation, runs_of
from kvsplice.conversation.layout import Layout
from kvsplice.conversation.messages import Json
from kvsplice.conversation.places import Places
from kvsplice.conversation.transcript import Transcript
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.queries import CacheRead
from kvsplice.interventions.staleness import fresh_length
from kvsplice.interventions.states import Ids, Span, State
from kvsplice.policies.passages import moved_passages, shared_paragraphs

if TYPE_CHECKING:
    from torch import Tensor

Reader = Callable[[CacheRead], Any]
"""Has the model answer a read of K/V."""


@dataclass(frozen=True)
class Request:
    """The new messages, as the tokens that the model is to answer from."""

    transcript: Transcript

    @property
    def messages(self) -> list[Json]:
        return self.transcript.visible_side.messages

    @property
    def ids(self) -> Ids:
        """Its tokens, to the end of the generation prompt. A position is an index of these."""
        return self.transcript.visible

    @cached_property
    def texts(self) -> list[str]:
        """Each token's text."""
        return self.transcript.chat.pieces(self.ids)

    @property
    def turns(self) -> Places:
        """The positions of each message's own text, or None where the template does not show it."""
        return self.transcript.visible_layout.places


class Cache:
    """A conversation whose K/V a server holds. `rotate` is whether moved keys are rotated, unless a policy says.

    Attributes:
        choosing: what the policy has spent on reading K/V, counted in tokens that pass through every layer.
    """

    def __init__(self, conversation: Conversation, read: Reader, *, rotate: bool) -> None:
        self.conversation, self.read, self._rotate = conversation, read, rotate
        self.choosing = 0.0

    @property
    def messages(self) -> list[Json]:
        return self.conversation.layout.messages

    @property
    def ids(self) -> Ids:
        return self.conversation.state.ids

    def prefix(self, request: Request) -> int:
        """How many tokens it starts with that the request does. The last token is always computed, for its logits."""
        return min(Prefix.similarity(self.ids, request.ids), len(request.ids) - 1)

    def unchanged(self, request: Request) -> list[TokenBlock]:
        """The request's unchanged tokens after the first edit, in order. An edit directly precedes each block."""
        return request.transcript.downstream

    def passages(self, request: Request) -> list[TokenBlock]:
        """After the common prefix, the longest stretches of the request that stand anywhere in the cache."""
        transcript = request.transcript
        return moved_passages(self.ids, request.ids[: transcript.body], transcript.markup)

    def paragraphs(self, request: Request) -> list[TokenBlock]:
        """The request's paragraphs that stand whole anywhere in the cache. Blank lines and turns part them."""
        return shared_paragraphs(self.conversation.layout, request.transcript.visible_layout)

    def reuse(
        self, request: Request, blocks: Iterable[TokenBlock] = (), *, alone: bool = False, rotate: bool | None = None
    ) -> Served:
        """Make the state in which the common prefix and some blocks take cached K/V, and all else is computed.

        Args:
            request: the request to answer.
            blocks: stretches of tokens that the cache and the request share, each as (cached, visible, length).
            alone: whether each block's K/V come from encoding it by itself, beforehand, and not from its old place.
            rotate: whether keys that land at another position are rotated for it. By default the audit's setting holds.

        Returns:
            The state.
        """
        held, prefix = self.conversation.state, self.prefix(request)
        rotate = self._rotate if rotate is None else rotate
        # A fresh prefix is left to be computed, so that states which differ in nothing are equal.
        start = held.prefix(prefix) if held.holders[:prefix].any() else State(request.ids[:prefix])
        spans = []
        for block in self._checked(blocks, request):
            source = State(self.ids[block.cached : block.cached_end]) if alone else held
            used = block.within(prefix, len(request.ids) - 1)
            source_start = used.cached - block.cached if alone else used.cached
            if used.length:
                spans.append(Span(used.visible, used.length, source, source_start, rotate=rotate))
        state = State(request.ids, (*start.spans, *spans), carries=start.carries)
        return Served(self, request, request.transcript.visible_layout, state, prefix)

    def _checked(self, blocks: Iterable[TokenBlock], request: Request) -> list[TokenBlock]:
        """In the request's order, and without empty ones."""
        given = (TokenBlock(*map(index, block)) for block in blocks)
        ordered = sorted((block for block in given if block.length), key=lambda block: block.visible)
        for block in ordered:
            cached, visible = self.ids[block.cached : block.cached_end], request.ids[block.visible : block.visible_end]
            if min(block) < 0 or len(visible) != block.length or cached != visible:
                raise KvspliceError(f"{block} does not hold the same tokens in the cache and in the request.")
        for before, after in pairwise(ordered):
            if after.visible < before.visible_end:
                raise KvspliceError(f"{before} and {after} overlap in the request.")
        return ordered


@dataclass(frozen=True)
class Served:
    """The state from which a server answers a request. No method changes it: some return a new one."""

    cache: Cache = field(compare=False)
    request: Request = field(compare=False)
    layout: Layout = field(compare=False)
    state: State
    """Up to the end of the generation prompt."""
    prefix: int
    """How many of its first tokens are taken from the cache as they stand there."""
    idle: str | None = field(default=None, compare=False)
    """If the policy did nothing of its own here, a sentence that says why."""
    keeps_old_text: bool = field(default=False, compare=False)
    """Whether its tokens are the cache's and the new turns', so that it holds no edit."""
    read_out: State | None = field(default=None, compare=False)
    """The same state once its K/V have been read out, so that it no longer leads back through a whole log."""

    @cached_property
    def conversation(self) -> Conversation:
        return Conversation.of(self.layout, replace(self.state, ids=self.layout.ids))

    @property
    def reused_positions(self) -> list[int]:
        """The positions after the common prefix that take cached K/V."""
        return [position for span in self._moved for position in span.indices]

    @property
    def reused(self) -> int:
        """How many of its tokens come from the cache, the common prefix included: a server's cached-token count."""
        return self.prefix + sum(span.length for span in self._moved)

    @cached_property
    def stale(self) -> list[tuple[int, int]]:
        """The positions that the cache has left with other K/V than the request's own, as (start, end) pairs."""
        state = self.state
        # Under keep-all, the tokens themselves part from the request's.
        right = min(fresh_length(state.holders), Prefix.similarity(state.ids, self.request.ids))
        moved = [span.indices for span in self._moved if state.holders[span.start : span.start + span.length].any()]
        parts = [range(right, len(state.ids))] if state.carries else [range(right, self.prefix), *moved]
        return [(part.start, part.stop) for part in parts if part]

    def recompute(self, positions: Iterable[int]) -> Served:
        """Compute some tokens in place of reusing them. Every computed token after them then reads their new K/V.

        Args:
            positions: the tokens' places. Those that are computed anyway may be among them.

        Returns:
            The new state.
        """
        chosen = set(self._admitted(positions))
        prefix, spans = min([self.prefix, *chosen]), list(self.state.spans)
        if prefix < self.prefix:
            held = self.cache.conversation.state
            spans = [*held.prefix(prefix).spans, Span(prefix, self.prefix - prefix, held, prefix), *self._moved]
        kept = [
            replace(span, start=run.start, length=len(run), source_start=span.source_start + run.start - span.start)
            for span in spans
            for run in runs_of(position for position in span.indices if position not in chosen)
        ]
        return replace(self, state=replace(self.state, spans=tuple(kept)), prefix=prefix)

    def with_last_message(self, text: str) -> Served:
        """Show the model another text in the last message, such as one with a note. All from the change on is computed.

        Args:
            text: the whole of that message.

        Returns:
            The new state. If nothing before the change is stale, it is the request as it was sent.
        """
        layout = self.request.transcript.with_last_message(text)
        ids = layout.ids + layout.last_token
        kept = self.state.prefix(min(Prefix.similarity(self.state.ids, ids), len(ids) - 1))
        if not kept.holders.any():
            return self.cache.reuse(self.request)
        prefix = min(self.prefix, len(kept.ids))
        return replace(self, layout=layout, state=kept.then(ids[len(kept.ids) :]), prefix=prefix)

    def kv(self, layer: int, positions: Iterable[int]) -> tuple[Tensor, Tensor]:
        """Read keys and values. The layers below `layer` are charged to the policy, for each token that they take.

        Args:
            layer: the layer to read.
            positions: the tokens to read. Reused ones cost nothing. A computed one needs all computed before it.

        Returns:
            The keys and the values, each [kv_heads, tokens, head_dim] in float32. RoPE has rotated the keys.
        """
        model, chosen = self.layout.chat.checkpoint.architecture, self._admitted(positions)
        model.require_kv((layer,))
        computed = set(range(self.prefix, len(self.state.ids))).difference(self.reused_positions)
        last = max(computed.intersection(chosen), default=-1)
        self.cache.choosing += sum(position <= last for position in computed) * layer / model.layers
        ((keys, values, *_),) = self.cache.read(CacheRead(self.state, tuple(chosen), (layer,)))
        return keys.cpu().float().clone(), values.cpu().float().clone()

    def did_nothing(self, reason: str) -> Served:
        """The same state, whose row will say that the policy did nothing of its own here, and why."""
        return replace(self, idle=reason)

    @property
    def _moved(self) -> list[Span]:
        return [span for span in self.state.spans if span.start >= self.prefix]

    def _admitted(self, positions: Iterable[int]) -> Sequence[int]:
        given = list(positions.tolist() if hasattr(positions, "tolist") else positions)
        for position in given:
            if isinstance(position, bool) or not 0 <= index(position) < len(self.state.ids):
                raise KvspliceError(f"{position!r} is not a position: this state has 0 to {len(self.state.ids) - 1}.")
        return list(map(index, given))
