"""Cells: which question is visible, and where the reply's keys and values were computed."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kvsplice.beds.items.item import Item
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.states import Ids, Span, State, with_stale_reply


@dataclass(frozen=True)
class Cell:
    """`visible` and `source` are roles: original, edited, donor or paraphrase.

    Even where they agree the reply is spliced, so that cells that are compared share one code path.
    """

    name: str
    visible: str
    source: str

    def subject_id(self, item: Item) -> str | None:
        """The item that this cell's measurements are stored under, or None if it does not apply."""
        return item.item if item.paraphrase or "paraphrase" not in (self.visible, self.source) else None

    def subject(self, item: Item, chat: Chat) -> Item:
        return item

    def source_question(self, item: Item) -> str:
        return item.wording(self.source)

    def openings(self, item: Item, chat: Chat, thinking: bool = False) -> tuple[Ids, Ids]:
        """What precedes the reply in the transcript, and in its source pass."""
        visible, source = (
            chat.opening(item.wording(role) + item.instruction, thinking) for role in (self.visible, self.source)
        )
        if len(visible) != len(source):
            raise KvspliceError(f"The questions of {item.item} differ in token length under this tokenizer.")
        return visible, source

    def state(self, item: Item, chat: Chat, turn: Ids, thinking: bool = False) -> State:
        """The whole state, ending in the probe `turn`."""
        return with_stale_reply(*self.openings(item, chat, thinking), item.reply_ids).then(turn)


@dataclass(frozen=True)
class RepeatCell(Cell):
    """The reply is encoded where it is predictable but answers nothing. Its keys are rotated into place."""

    def source_question(self, item: Item) -> str:
        return f"Repeat exactly: {item.reply.strip()}"

    def openings(self, item: Item, chat: Chat, thinking: bool = False) -> tuple[Ids, Ids]:
        visible = chat.opening(item.wording(self.visible) + item.instruction, thinking)
        return visible, chat.opening(self.source_question(item), thinking)


@dataclass(frozen=True)
class ImprobableCell(Cell):
    """The reply is the pool's valid but improbably worded one, which makes an item of another kind."""

    def subject_id(self, item: Item) -> str | None:
        return f"improbable-{item.item.removeprefix('main-')}" if item.improbable_reply else None

    def subject(self, item: Item, chat: Chat) -> Item:
        reworded = item.with_reply(chat.encode_reply(item.improbable_reply), chat)
        return replace(reworded, item=str(self.subject_id(item)))


@dataclass(frozen=True)
class StaleQuestionCell(Cell):
    """Only the question's own tokens are stale. The reply keeps the K/V that follow the visible question."""

    def state(self, item: Item, chat: Chat, turn: Ids, thinking: bool = False) -> State:
        visible, source = self.openings(item, chat, thinking)
        differing = [index for index, pair in enumerate(zip(visible, source, strict=True)) if pair[0] != pair[1]]
        start, end = differing[0], differing[-1] + 1
        record = State(visible + item.reply_ids)
        spans = (Span(start, end - start, State(source), start), Span(end, len(record.ids) - end, record, end))
        return State(record.ids + turn, spans)


OWN_FULL = Cell("own_full", "original", "original")
OFF_CACHED = Cell("off_cached", "edited", "original")
OFF_DONOR = Cell("off_donor", "edited", "donor")
OFF_RECOMPUTED = Cell("off_recomputed", "edited", "edited")
REV_MIS = Cell("rev_mis", "original", "edited")
OFF_PARAPHRASE = Cell("off_paraphrase", "edited", "paraphrase")

FOUR_CELLS = (OWN_FULL, OFF_CACHED, OFF_DONOR, OFF_RECOMPUTED)
FIVE_CELLS = (*FOUR_CELLS, REV_MIS)
SIX_CELLS = (*FIVE_CELLS, OFF_PARAPHRASE)
