"""A case as tokens under one chat template, with its two sides aligned."""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise
from typing import Any

from rapidfuzz.distance import Prefix

from interventions.chat import SLOT, Chat, Message, assistant, user
from interventions.errors import KvspliceError
from interventions.states import Ids
from kvsplice.audit.alignment import Block, Pair, gaps, joined, pair_turns
from kvsplice.audit.cases import MAX_TOKENS

_SAME_TURN_SHARE = 0.5
_MAX_CHARACTERS = 32 * MAX_TOKENS


class Transcript:
    """With `ends_new`, the last visible turn is never matched with a cached one."""

    def __init__(
        self, chat: Chat, cached: list[Message], visible: list[Message], tools: Any = None, *, ends_new: bool = False
    ) -> None:
        self._chat, self._tools = chat, tools
        self._cached_messages, self._visible_messages = cached, visible
        grown = len(visible) > len(cached) and visible[-1] != cached[-1]
        self._ends_new = ends_new or grown or cached[-1]["role"] == "assistant"
        self._as_rendered = self._encode(cached, prompt=False)
        self.cached = self._as_history if chat.layout == "template" else self._as_rendered
        self.visible = self._encode(visible, prompt=True)
        # The generation prompt is always fresh. Where a template has none, the last token is.
        self._body = min(_shared(self._encode(visible, prompt=False), self.visible), len(self.visible) - 1)
        self.identical = min(_shared(self.cached, self.visible), len(self.visible) - 1)

    @cached_property
    def downstream(self) -> list[Block]:
        """The unchanged tokens after the first difference. An edit directly precedes each block."""
        return self._blocks(self.cached, self._pairs)[1:]

    @cached_property
    def new_turns(self) -> Ids:
        """The visible tokens after the last turn that the cache holds, edited or not."""
        held = next((pair for pair in reversed(self._pairs) if self._is_same_turn(pair)), None)
        if held is None:
            # The cache already starts with whatever opens every conversation, such as a BOS.
            return self.visible[_shared(self.visible, self._chat.encode_document("")) :]
        # Where a template closes only replies, a last cached user turn is half of a visible turn.
        closed = any(self.cached[index] in self._chat.stops for index in held.cached)
        return self.visible[min(held.visible.stop if closed else held.blocks[-1].visible_end, self._body) :]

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
                range(start, next((i for i in range(start, self._body + 1) if self.visible[i] in chat.stops), start))
            )
        return spans

    def differences(self) -> list[dict[str, Any]]:
        """The user's edits, and apart from them what the template changed by itself. New turns are neither."""
        edits = self._gaps(self.cached, self._pairs)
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

    def _pair(self, cached: Ids) -> list[Pair]:
        turns = self._turns(self.visible[: self._body])
        return pair_turns(cached, self.visible, self._turns(cached), turns[:-1] if self._ends_new else turns)

    def _blocks(self, cached: Ids, pairs: list[Pair]) -> list[Block]:
        """The identical start, even if it is empty, then the later matches."""
        start = min(_shared(cached, self.visible), len(self.visible) - 1)
        later = (block for pair in pairs for block in pair.blocks)
        clipped = [b.within(max(start, b.visible + start - b.cached), self._body) for b in later]
        return [Block(0, 0, start), *joined(clipped)]

    def _gaps(self, cached: Ids, pairs: list[Pair]) -> list[tuple[Ids, Ids]]:
        blocks = self._blocks(cached, pairs)
        end = max(
            blocks[-1].visible_end, pairs[-1].visible.stop if pairs and blocks[-1].cached_end < len(cached) else 0
        )
        return [(cached[a.start : a.stop], self.visible[b.start : b.stop]) for a, b in gaps(blocks, len(cached), end)]

    def _described(self, cause: str, changes: list[tuple[Ids, Ids]]) -> list[dict[str, Any]]:
        return [{"cause": cause, "cached": self._chat.decode(a), "visible": self._chat.decode(b)} for a, b in changes]

    def _is_same_turn(self, pair: Pair) -> bool:
        """Whether half of the shorter turn's own words survive. Headers match in any two turns."""
        markup = set(self._chat.probe_turn(""))
        matched = [index for block in pair.blocks for index in range(block.cached, block.cached_end)]
        kept = sum(self.cached[index] not in markup for index in matched)
        ours = sum(self.cached[index] not in markup for index in pair.cached)
        theirs = sum(self.visible[index] not in markup for index in pair.visible)
        return bool(matched) and kept >= _SAME_TURN_SHARE * min(ours, theirs)

    def _turns(self, ids: Ids) -> list[range]:
        """Cut after each end-of-turn token and the line break that follows it."""
        ends = [index + 1 for index, token in enumerate(ids) if token in self._chat.stops]
        ends = [end + (end < len(ids) and not self._chat.decode(ids[end : end + 1]).strip()) for end in ends]
        return [range(start, end) for start, end in pairwise(sorted({0, *ends, len(ids)}))]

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
