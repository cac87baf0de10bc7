"""A case as tokens under one chat template, with its two sides aligned."""

from __future__ import annotations

from functools import cached_property
from typing import Literal, NamedTuple

from kvsplice.beds.core.wordings import NOTE
from kvsplice.beds.items.text import fill
from kvsplice.conversation.alignment import SAME_TURN_SHARE, Pair, TokenBlock, joined, pair_turns
from kvsplice.conversation.history import substance
from kvsplice.conversation.messages import Prompt
from kvsplice.conversation.rendering import Rendering, after_closer, before_closers, cut_into_turns, shared
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.states import Ids

CacheEnd = Literal["written", "request", "reply"]
_OTHER_NOTE = NOTE.replace("my question", "a message")


class Alignment(NamedTuple):
    pairs: list[Pair]
    blocks: list[TokenBlock]
    """The identical start, even if it is empty, then the later matches."""


class Transcript:
    """A case's two sides in tokens. Visible messages from `new_from` on are new.

    With `probing`, the last is a probe: it is never matched with a cached one, and the prompt runs on to its answer.
    `cache_end` says how the cache came about: from the `written` messages, from a `request` that ends in its
    generation prompt, or from a request and the `reply` that a server generated, whose stop token is never encoded.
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
    ) -> None:
        self.chat, self._probing = chat, probing
        self._prompts, self._new_from = (cached, visible), new_from
        self._lacks_stop = cache_end == "reply" and chat.layout != "template"
        self._keeps_the_end = new_from > 0 and visible.messages[new_from - 1] == cached.messages[-1]
        self.cached_side, self.visible_side = Rendering(chat, cached), Rendering(chat, visible)
        self.markup = frozenset(chat.probe_turn(""))
        """The tokens that the template puts around every turn."""
        self.header = chat.continuation("x", chat.answer_header) if chat.answer_header else ()
        """What leads from the generation prompt straight to an answer, in a template with channels."""
        self.visible = self.visible_side.to_answer + (self.header if probing else ())
        self.body = self.visible_side.body
        """Where the generation prompt starts."""

        if cache_end == "request":
            held = self.cached_side.to_answer
        else:
            held = self.cached_side.as_history if chat.layout == "template" else self.cached_side.as_generated
        self._new_start, closing = self.visible_side.start_of(new_from)
        self.reopened: Ids = ()
        """The tokens that closed the cache's last turn, where the template closes it otherwise before a new message."""
        if self._lacks_stop:
            self._new_start = before_closers(chat, self.visible, self._new_start)
        elif held[len(held) - len(closing) :] == closing:
            self.reopened = closing
        else:
            self._new_start = after_closer(chat, self.visible, self._new_start)
        self.cached = self.as_cached(held)
        self.new_turns = self.visible[self._new_start :]
        self.identical = self._prefix(self.cached)
        """How many tokens a prefix cache reuses."""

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

    @cached_property
    def noted(self) -> Ids:
        """The visible tokens, where the last message opens with a note that quotes each edited one."""
        cached, visible = self._prompts
        *earlier, last = visible.messages
        held = {"", *map(substance, cached.messages)}
        edited = (message for message in earlier[: self._new_from] if substance(message) not in held)
        notes = [fill(NOTE if m["role"] == "user" else _OTHER_NOTE, {"visible": substance(m)}) for m in edited]
        prompt = visible.with_messages([*earlier, {**last, "content": " ".join([*notes, last["content"]])}])
        return Rendering(self.chat, prompt).to_answer + (self.header if self._probing else ())

    @cached_property
    def replies(self) -> list[range]:
        return self.visible_side.replies()

    @cached_property
    def visible_turns(self) -> list[range]:
        return cut_into_turns(self.chat, self.visible[: self.body], self._new_start, self.visible_side.preamble)

    def align(self, cached: Ids) -> Alignment:
        """The visible tokens against some rendering of the cached messages."""

        def allowed(pair: Pair) -> bool:
            """A new turn lends nothing from an old one just because their headers, or the tools in them, match."""
            if pair.visible.start < self._new_start or self._keeps_the_end:
                return pair.visible.start < self._new_start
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
