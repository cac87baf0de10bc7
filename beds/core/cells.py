"""Cells: which question is visible, and where the reply's keys and values were computed."""

from __future__ import annotations

from dataclasses import dataclass

from kvsplice.beds.items.item import REPLY, ChatTokens, Item
from kvsplice.interventions.states import Ids, Span, State

from kvsplice.conversation.alignment import TokenBlock
from kvsplice.conversation.conversation import Conversation


@dataclass(frozen=True)
class Cell:
    """A pairing of a visible question with the source of the reply's cache.

    `visible` and `source` are roles: original, edited, donor or paraphrase.

    Even where they agree the reply is spliced, so that cells that are compared share one code path.
    """

    name: str
    visible: str
    source: str

    def applies_to(self, item: Item) -> bool:
        return bool(item.wording(self.visible) and item.wording(self.source))

    def as_shown(self, item: Item) -> Item:
        """The item with the reply and the other turns that it has in this cell."""
        return item

    def state(self, tokens: ChatTokens, turn: Ids) -> State:
        """The whole state, ending in the probe `turn`. Where the openings differ in length, the keys are moved."""
        visible, source = tokens.layout(self.visible), tokens.layout(self.source)
        reply = visible.text_of(REPLY)
        kept = self.stale_part(TokenBlock(source.text_of(REPLY).start, reply.start, len(reply)))
        return Conversation.of(source).keeping(visible, 0, kept).state.then(turn)

    def probed(self, tokens: ChatTokens, prompt: str) -> State:
        """The state from which the model answers the user's turn `prompt`."""
        return self.state(tokens, tokens.probe_turn(prompt))

    def made_for(self, item: Item) -> Cell:
        """Ready to be probed on that item. Only a cell in Python has anything to do for that."""
        return self

    def stand_in(self) -> Cell:
        """A cell that is put the same probes, and that runs none of the user's code."""
        return self

    def stale_part(self, reply: TokenBlock) -> list[TokenBlock]:
        """The reply's tokens that keep the K/V of the source."""
        return [reply]


@dataclass(frozen=True)
class StaleQuestionCell(Cell):
    """Only the question's own tokens are stale. The reply keeps the K/V that follow the visible question.

    Unless it is `whole`, the stale tokens end at the last one in which the two questions differ.
    """

    whole: bool = False

    def applies_to(self, item: Item) -> bool:
        return super().applies_to(item) and not {self.visible, self.source} & {*item.unequal_lengths}

    def state(self, tokens: ChatTokens, turn: Ids) -> State:
        visible, source = tokens.role_opening(self.visible), tokens.role_opening(self.source)
        differing = [index for index, pair in enumerate(zip(visible, source, strict=True)) if pair[0] != pair[1]]
        start, end = differing[0], differing[-1] + 1
        if self.whole:
            questions = [tokens.question_tokens(role) for role in (self.visible, self.source)]
            start, end = min(place.start for place in questions), max(place.stop for place in questions)
        record = State(visible + tokens.item.reply_ids)
        spans = (Span(start, end - start, State(source), start), Span(end, len(record.ids) - end, record, end))
        return State(record.ids + turn, spans)


@dataclass(frozen=True)
class RefreshedCell(Cell):
    """A stale reply whose `first` and `last` tokens are encoded again, on top of what precedes them."""

    first: int = 0
    last: int = 0

    def stale_part(self, reply: TokenBlock) -> list[TokenBlock]:
        kept = reply.within(reply.visible + self.first, reply.visible_end - self.last)
        return [kept] if kept.length else []


OWN_FULL = Cell("own_full", "original", "original")
OFF_CACHED = Cell("off_cached", "edited", "original")
OFF_DONOR = Cell("off_donor", "edited", "donor")
OFF_RECOMPUTED = Cell("off_recomputed", "edited", "edited")
REV_MIS = Cell("rev_mis", "original", "edited")
OFF_PARAPHRASE = Cell("off_paraphrase", "edited", "paraphrase")

FOUR_CELLS = (OWN_FULL, OFF_CACHED, OFF_DONOR, OFF_RECOMPUTED)
FIVE_CELLS = (*FOUR_CELLS, REV_MIS)
SIX_CELLS = (*FIVE_CELLS, OFF_PARAPHRASE)
