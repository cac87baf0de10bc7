"""A case as tokens under one chat template, with its two sides aligned."""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise
from typing import Any

from rapidfuzz.distance import Prefix

from kvsplice.audit.alignment import SAME_TURN_SHARE, Block, Pair, gaps, joined, pair_turns
from kvsplice.audit.cases import MAX_TOKENS
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.renderer import SLOT, Message, assistant, user
from kvsplice.interventions.states import Ids

_MAX_CHARACTERS = 32 * MAX_TOKENS


class Transcript:
    """Visible messages from `new_from` on are new. With `probing`, the last is never matched with a cached one."""

    def __init__(
        self,
        chat: Chat,
        cached: list[Message],
        visible: list[Message],
        tools: Any,
        new_from: int,
        *,
        probing: bool = False,
    ) -> None:
        self._chat, self._tools, self._probing = chat, tools, probing
        self.markup = frozenset(chat.probe_turn(""))
        self._cached_messages, self._visible_messages = cached, visible
        self._as_rendered = self._encode(cached, prompt=False)
        self.cached = self._as_history if chat.layout == "template" else self._as_rendered
        self.visible = self._encode(visible, prompt=True)
        # The generation prompt is always fresh. Where a template has none, the last token is.
        self.body = min(_shared(self._encode(visible, prompt=False), self.visible), len(self.visible) - 1)
        self._new_start, self._reopened = self._start_of(new_from)
        self.cached = self.cached[: len(self.cached) - len(self._reopened)]
        self.new_turns = self.visible[self._new_start :]
        self.identical = min(_shared(self.cached, self.visible), len(self.visible) - 1)

    @cached_property
    def downstream(self) -> list[Block]:
        """The unchanged tokens after the first difference. An edit directly precedes each block."""
        return self._blocks(self.cached, self._pairs)[1:]

    @cached_property
    def replies(self) -> list[range]:
        """Each visible assistant turn as the model would write it: after its header, up to its end-of-turn token."""
        chat, messages, spans = self._chat, self._visible_messages, []
        if chat.probe_turn("x")[0] not in chat.stops:
            raise KvspliceError("keep-replies needs a template that closes each reply with an end-of-turn token.")
        for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            # Later exchanges stay, since a template may render a turn by what follows it.
            later = next((i for i in range(index, len(messages)) if messages[i]["role"] == "user"), len(messages))
            marked = chat.render([*messages[:index], assistant(SLOT), *messages[later:]], tools=self._tools)
            start = _shared(chat.encode(marked.partition(SLOT)[0].rstrip(" ")), self.visible)
            spans.append(
                range(start, next((i for i in range(start, self.body + 1) if self.visible[i] in chat.stops), start))
            )
        return spans

    def differences(self) -> list[dict[str, Any]]:
        """The user's edits, and apart from them what the template changed by itself. New turns are neither."""
        edits = self._gaps(self.cached, self._pairs)
        if self._reopened:
            return self._described("template", [(self._reopened, ())]) + self._described("user", edits)
        if self._as_history != self.cached:
            after_template = self._gaps(self._as_history, self._pair(self._as_history))
            if _size(after_template) < _size(edits):
                pairs = pair_turns(
                    self.cached, self._as_history, self._turns(self.cached), self._turns(self._as_history)
                )
                own = gaps(joined([b for pair in pairs for b in pair.blocks]), len(self.cached), len(self._as_history))
                by_template = [(self.cached[a.start : a.stop], self._as_history[b.start : b.stop]) for a, b in own]
                return self._described("template", by_template) + self._described("user", after_template)
        return self._described("user", edits)

    @cached_property
    def _pairs(self) -> list[Pair]:
        return self._pair(self.cached)

    @cached_property
    def _as_history(self) -> Ids:
        """The cached messages as the template renders them once another user turn follows."""
        messages = self._cached_messages
        follow_up = [assistant(SLOT), user("x")] if messages[-1]["role"] in ("user", "tool") else [user("x")]
        longer = self._chat.render([*messages, *follow_up], tools=self._tools).partition(SLOT)[0]
        ids, turns = self._chat.encode(longer), self._turns(self._as_rendered)
        if _shared(ids, self._as_rendered) == len(self._as_rendered):
            return self._as_rendered
        return ids[: self._turns(ids)[: len(turns)][-1].stop]

    def _start_of(self, message: int) -> tuple[int, Ids]:
        """Where a visible message starts, and the cached closing tokens that it takes the place of.

        Some templates put several messages in one turn: parallel tool results, or a question and its reply.
        """
        messages, turns = self._visible_messages, self._turns(self.visible[: self.body])
        if message == len(messages):
            return self.body, ()
        including = self._encode(messages[: message + 1], prompt=False)
        if message == 0:
            # The cache already starts with what opens every conversation: a default system turn, or a BOS.
            has_default_turn = len(self._turns(including)) > 1
            return turns[0].stop if has_default_turn else _shared(self.visible, self._chat.encode_document("")), ()
        before = self._encode(messages[:message], prompt=False)
        earlier = self._turns(before)
        if not earlier:
            return 0, ()
        turn = turns[min(len(earlier), len(turns)) - 1]
        if len(self._turns(including)) > len(earlier):
            # A space after the end-of-turn token may belong to the next message.
            return turn.stop - (before[-1] != self.visible[turn.stop - 1]), ()
        last = before[earlier[-1].start :]
        alike = _shared(last, self.visible[turn.start : turn.stop])
        closing = last[alike:]
        return turn.start + alike, closing if self.cached[len(self.cached) - len(closing) :] == closing else ()

    def _pair(self, cached: Ids) -> list[Pair]:
        markup = self.markup

        def allowed(pair: Pair) -> bool:
            """A new turn lends nothing from an old one just because their headers match."""
            if pair.visible.start < self._new_start:
                return True
            kept = sum(token not in markup for b in pair.blocks for token in cached[b.cached : b.cached_end])
            own = sum(self.visible[index] not in markup for index in pair.visible)
            return kept >= SAME_TURN_SHARE * own

        turns = self._turns(self.visible[: self.body], self._new_start)
        return pair_turns(cached, self.visible, self._turns(cached), turns[:-1] if self._probing else turns, allowed)

    def _blocks(self, cached: Ids, pairs: list[Pair]) -> list[Block]:
        """The identical start, even if it is empty, then the later matches."""
        start = min(_shared(cached, self.visible), len(self.visible) - 1)
        later = (block for pair in pairs for block in pair.blocks)
        clipped = [b.within(max(start, b.visible + start - b.cached), self.body) for b in later]
        return [Block(0, 0, start), *joined(clipped)]

    def _gaps(self, cached: Ids, pairs: list[Pair]) -> list[tuple[Ids, Ids]]:
        blocks = self._blocks(cached, pairs)
        end = max(
            blocks[-1].visible_end, pairs[-1].visible.stop if pairs and blocks[-1].cached_end < len(cached) else 0
        )
        return [(cached[a.start : a.stop], self.visible[b.start : b.stop]) for a, b in gaps(blocks, len(cached), end)]

    def _described(self, cause: str, changes: list[tuple[Ids, Ids]]) -> list[dict[str, Any]]:
        return [{"cause": cause, "cached": self._chat.decode(a), "visible": self._chat.decode(b)} for a, b in changes]

    def _turns(self, ids: Ids, also_at: int = 0) -> list[range]:
        """Cut after each end-of-turn token and the line break that follows it."""
        ends = [index + 1 for index, token in enumerate(ids) if token in self._chat.stops]
        ends = [end + (end < len(ids) and not self._chat.decode(ids[end : end + 1]).strip()) for end in ends]
        return [range(start, end) for start, end in pairwise(sorted({0, also_at, *ends, len(ids)}))]

    def _encode(self, messages: list[Message], *, prompt: bool) -> Ids:
        text = self._chat.render(messages, prompt=prompt, tools=self._tools)
        ids = self._chat.encode(text) if len(text) <= _MAX_CHARACTERS else None
        if ids is None or len(ids) > MAX_TOKENS:
            raise KvspliceError(f"This transcript is longer than the limit of {MAX_TOKENS:,} tokens.")
        return ids


def _shared(ours: Ids, theirs: Ids) -> int:
    return Prefix.similarity(ours, theirs)


def _size(changes: list[tuple[Ids, Ids]]) -> int:
    return sum(len(ours) + len(theirs) for ours, theirs in changes)
