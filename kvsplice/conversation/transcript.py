"""A case as tokens under one chat template, with its two sides aligned."""

from __future__ import annotations

from functools import cached_property
from typing import Literal, NamedTuple

from kvsplice.conversation.alignment import SAME_TURN_SHARE, Pair, TokenBlock, joined, pair_turns
from kvsplice.conversation.layout import Layout
from kvsplice.conversation.messages import Prompt
from kvsplice.conversation.places import Places
from kvsplice.conversation.rendering import Rendering, after_closer, before_closers, cut_into_turns, shared
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.states import Ids

CacheEnd = Literal["written", "request", "reply"]


class Alignment(NamedTuple):
    pairs: list[Pair]
    blocks: list[TokenBlock]
    """The identical start, even if it is empty, then the later matches."""


class Transcript:
    """A case's two sides in tokens. Visible messages from `new_from` on are new.

    With `probing`, the last is a probe: it is never matched with a cached one, and the prompt runs on to its answer.
    `cache_end` says how the cache came about: from the `written` messages, from a `request` that ends in its
    generation prompt, or from a request and the `reply` that a server generated, whose stop token is never encoded.
    A `held` layout gives the very tokens of the cached messages, which may have been added a few at a time.
    """

    def __init__(
        self,
        chat: Chat,
        cached: Prompt,
        visible: Prompt,
        new_from: int,
        *,
        probing: bool = False,
        cache_end: CacheEnd = "written",
        held: Layout | None = None,
    ) -> None:
        self.chat, self.new_from = chat, new_from
        self._probing, self._cache_end, self._held = probing, cache_end, held
        self._lacks_stop = cache_end == "reply" and chat.layout != "template"
        self._keeps_the_end = new_from > 0 and visible.messages[new_from - 1] == cached.messages[-1]
        as_served, self._thinking = (held.as_served, held.thinking) if held else (True, False)
        self.cached_side = Rendering(chat, cached, as_served=as_served)
        self.visible_side = Rendering(chat, visible, as_served=as_served)
        self.markup = frozenset(chat.probe_turn(""))
        """The tokens that the template puts around every turn."""
        self.header = chat.answer_header_ids
        """What leads from the generation prompt straight to an answer, in a template with channels."""
        self.visible = self.visible_side.to_answer + (self.header if probing else ())
        self.body = self.visible_side.body
        """Where the generation prompt starts."""

        in_cache = self._rendered_cache
        if held:
            in_cache = held.ids[: held.end] + in_cache[self._cached_turns_end :]
        self.new_start, closing = self.visible_side.start_of(new_from)
        self.reopened: Ids = ()
        """The tokens that closed the cache's last turn, where the template closes it otherwise before a new message."""
        if self._lacks_stop:
            self.new_start = before_closers(chat, self.visible, self.new_start)
        elif in_cache[len(in_cache) - len(closing) :] == closing:
            self.reopened = closing
        else:
            self.new_start = after_closer(chat, self.visible, self.new_start)
        self.cached = self.as_cached(in_cache)
        self.new_turns = self.visible[self.new_start :]
        self.identical = self._prefix(self.cached)
        """How many tokens a prefix cache reuses."""

    @classmethod
    def between(cls, held: Layout, request: Prompt, new_from: int) -> Transcript:
        """From a conversation that is in a cache to the next request."""
        cache_end: CacheEnd = "request" if held.last_token else "written"
        return cls(held.chat, held.prompt, request, new_from, cache_end=cache_end, held=held)

    @cached_property
    def cached_layout(self) -> Layout:
        places = self._held.places if self._held else self._cached_turns
        return Layout(
            self.chat, self.cached_side.prompt, self.cached, places, self.cached_side.as_served, self._thinking
        )

    @cached_property
    def visible_layout(self) -> Layout:
        return Layout.of_request(self.visible_side, self.visible, thinking=self._thinking)

    @cached_property
    def _rendered_cache(self) -> Ids:
        if self._cache_end == "request":
            return self.cached_side.to_answer
        return self.cached_side.as_history if self.chat.layout == "template" else self.cached_side.as_generated

    @cached_property
    def _cached_turns(self) -> Places:
        """Each cached message's tokens in `_rendered_cache`."""
        side = self.cached_side
        if self._cache_end == "request":
            return side.turns_in(side.to_answer, side.request_text)
        if self._rendered_cache == side.as_written:
            return side.turns_in(side.as_written, side.text)
        form = side.history_text if self.chat.layout == "template" else side.generated_text
        return side.turns_in(self._rendered_cache, form)

    @property
    def _cached_turns_end(self) -> int:
        return max((place.stop for place in self._cached_turns if place is not None), default=0)

    def as_cached(self, rendered: Ids) -> Ids:
        """Some rendering of the cached messages, without the closing tokens that the cache lacks."""
        if self._lacks_stop:
            return rendered[: before_closers(self.chat, rendered, len(rendered))]
        end = len(rendered) - len(self.reopened)
        return rendered[:end] if rendered[end:] == self.reopened else rendered

    @cached_property
    def alignment(self) -> Alignment:
        return self.align(self.cached)

    @property
    def downstream(self) -> list[TokenBlock]:
        """The unchanged tokens after the first difference. An edit directly precedes each block."""
        return self.alignment.blocks[1:]

    def with_last_message(self, text: str) -> Layout:
        """The visible side, where the last message shows `text`."""
        *earlier, last = self.visible_side.messages
        side = self.visible_side.with_messages([*earlier, {**last, "content": text}])
        return Layout.of_request(side, side.to_answer + (self.header if self._probing else ()), thinking=self._thinking)

    @cached_property
    def replies(self) -> list[range]:
        return self.visible_side.replies()

    @cached_property
    def visible_turns(self) -> list[range]:
        return cut_into_turns(self.chat, self.visible[: self.body], self.new_start, self.visible_side.preamble)

    def align(self, cached: Ids) -> Alignment:
        """The visible tokens against some rendering of the cached messages."""

        def allowed(pair: Pair) -> bool:
            """A new turn lends nothing from an old one just because their headers, or the tools in them, match."""
            if pair.visible.start < self.new_start or self._keeps_the_end:
                return pair.visible.start < self.new_start
            matched = (token for block in pair.blocks for token in cached[block.cached : block.cached_end])
            kept = sum(token not in self.markup for token in matched)
            length = sum(self.visible[index] not in self.markup for index in pair.visible)
            return kept >= SAME_TURN_SHARE * length

        cached_turns = cut_into_turns(self.chat, cached, self.cached_side.preamble)
        visible_turns = self.visible_turns[:-1] if self._probing else self.visible_turns
        pairs = pair_turns(cached, self.visible, cached_turns, visible_turns, allowed)
        prefix = self._prefix(cached)
        later = [block.from_position(prefix) for pair in pairs for block in pair.blocks]
        return Alignment(pairs, [TokenBlock(0, 0, prefix), *joined(later)])

    def _prefix(self, cached: Ids) -> int:
        """The last token is always evaluated, for its logits."""
        return min(shared(cached, self.visible), len(self.visible) - 1)
