"""Cells: which question is visible, and where the reply's keys and values were computed."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kvsplice.beds.items.item import Item
from kvsplice.beds.items.tokens import ChatTokens, tokens_of
from kvsplice.interventions.conversation import Turn
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.states import Ids, Span, State

ROLES = ("original", "edited", "donor", "paraphrase")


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
        has_questions = all(item.wording(role) for role in (self.visible, self.source) if role in ROLES)
        return item.item if has_questions else None

    def subject(self, item: Item, chat: Chat) -> Item:
        return item

    def source_question(self, item: Item) -> str:
        return item.wording(self.source)

    def visible_opening(self, tokens: ChatTokens) -> Ids:
        return tokens.role_opening(self.visible)

    def source_opening(self, tokens: ChatTokens) -> Ids:
        """What precedes the reply in the pass that computes its keys and values."""
        return tokens.role_opening(self.source)

    def state(self, tokens: ChatTokens, turn: Ids) -> State:
        """The whole state, ending in the probe `turn`. Where the openings differ in length, the keys are moved."""
        visible, reply = self.visible_opening(tokens), tokens.reply(self.visible)
        source = self.source_opening(tokens)
        span = Span(len(visible), len(reply), State(source + tokens.reply(self.source)), len(source))
        return State(visible + reply + turn, (span,))


@dataclass(frozen=True)
class RepeatCell(Cell):
    """The reply is encoded after a request to repeat it, where it is predictable."""

    def source_question(self, item: Item) -> str:
        return f"Repeat exactly: {item.reply.strip()}"

    def source_opening(self, tokens: ChatTokens) -> Ids:
        return tokens.opening(self.source_question(tokens.item))


@dataclass(frozen=True)
class PrimedCell(Cell):
    """In the source pass, an earlier exchange quotes the reply, which is then predictable even where it misfits.

    Where the two roles agree, that exchange is visible too.
    """

    def visible_opening(self, tokens: ChatTokens) -> Ids:
        return self.source_opening(tokens) if self.visible == self.source else super().visible_opening(tokens)

    def source_opening(self, tokens: ChatTokens) -> Ids:
        item = tokens.item
        quote = Turn("user", f'Keep this text in mind: "{item.reply.strip()}"'), Turn("assistant", "I will.")
        primed = replace(item, around=replace(item.around, before=item.around.before + quote))
        return super().source_opening(tokens_of(primed, tokens.chat))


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

    def subject_id(self, item: Item) -> str | None:
        return None if {self.visible, self.source} & {*item.unequal_lengths} else item.item

    def state(self, tokens: ChatTokens, turn: Ids) -> State:
        visible, source = tokens.role_opening(self.visible), self.source_opening(tokens)
        differing = [index for index, pair in enumerate(zip(visible, source, strict=True)) if pair[0] != pair[1]]
        start, end = differing[0], differing[-1] + 1
        record = State(visible + tokens.item.reply_ids)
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
