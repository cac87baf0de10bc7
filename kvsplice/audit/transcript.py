"""A case as tokens under one chat template, with its two sides aligned."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from kvsplice.audit.alignment import SAME_TURN_SHARE, Block, Pair, joined, pair_turns
from kvsplice.audit.cases import Case
from kvsplice.audit.messages import Prompt
from kvsplice.audit.rendering import Rendering, cut_into_turns, shared
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.states import Ids


class Alignment(NamedTuple):
    pairs: list[Pair]
    blocks: list[Block]
    """The identical start, even if it is empty, then the later matches."""


class Transcript:
    """Visible messages from `new_from` on are new.

    With `probing`, the last is never matched with a cached one. With `cached_as_request`, the cached side was sent
    to a server as it stands, so the cache ends in its generation prompt.
    """

    def __init__(
        self,
        chat: Chat,
        cached: Prompt,
        visible: Prompt,
        new_from: int,
        *,
        probing: bool = False,
        cached_as_request: bool = False,
    ) -> None:
        self.chat, self._probing = chat, probing
        self.cached_side, self.visible_side = Rendering(chat, cached), Rendering(chat, visible)
        self.markup = frozenset(chat.probe_turn(""))
        """The tokens that the template puts around every turn."""
        self.visible = self.visible_side.to_answer
        self.body = self.visible_side.body
        """Where the generation prompt starts."""

        if cached_as_request:
            held = self.cached_side.to_answer
        else:
            held = self.cached_side.as_history if chat.layout == "template" else self.cached_side.as_written
        self._new_start, closing = self.visible_side.start_of(new_from)
        self.reopened = closing if held[len(held) - len(closing) :] == closing else ()
        """The tokens that closed the cache's last turn, where a new message carries that turn on."""
        self.cached = held[: len(held) - len(self.reopened)]
        self.new_turns = self.visible[self._new_start :]
        self.identical = self._prefix(self.cached)
        """How many tokens a prefix cache reuses."""

    @classmethod
    def of(cls, chat: Chat, case: Case) -> Transcript:
        return cls(chat, case.prompt("cached"), case.prompt("visible"), case.first_new)

    @cached_property
    def alignment(self) -> Alignment:
        return self.align(self.cached)

    @property
    def downstream(self) -> list[Block]:
        """The unchanged tokens after the first difference. An edit directly precedes each block."""
        return self.alignment.blocks[1:]

    @cached_property
    def replies(self) -> list[range]:
        return self.visible_side.replies()

    @cached_property
    def visible_turns(self) -> list[range]:
        return cut_into_turns(self.chat, self.visible[: self.body], self._new_start, self.visible_side.preamble)

    def align(self, cached: Ids) -> Alignment:
        """The visible tokens against some rendering of the cached messages."""

        def allowed(pair: Pair) -> bool:
            """A new turn lends nothing from an old one just because their headers match."""
            if pair.visible.start < self._new_start:
                return True
            matched = (token for block in pair.blocks for token in cached[block.cached : block.cached_end])
            kept = sum(token not in self.markup for token in matched)
            own = sum(self.visible[index] not in self.markup for index in pair.visible)
            return kept >= SAME_TURN_SHARE * own

        cached_turns = cut_into_turns(self.chat, cached, self.cached_side.preamble)
        visible_turns = self.visible_turns[:-1] if self._probing else self.visible_turns
        pairs = pair_turns(cached, self.visible, cached_turns, visible_turns, allowed)
        prefix = self._prefix(cached)
        later = [block.from_position(prefix) for pair in pairs for block in pair.blocks]
        return Alignment(pairs, [Block(0, 0, prefix), *joined(later)])

    def _prefix(self, cached: Ids) -> int:
        """The last token is always evaluated, for its logits."""
        return min(shared(cached, self.visible), len(self.visible) - 1)
