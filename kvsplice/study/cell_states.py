"""What each cell in Python gave the model, stored so that the folder can show it without the code."""

from __future__ import annotations

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from kvsplice.conversation.conversation import Conversation
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.staleness import Holder
from kvsplice.store.folder import Folder, Table

FRESH = Holder.FRESH.name.lower()


class PlacedTurn(NamedTuple):
    role: str
    start: int
    end: int


class CellState(BaseModel):
    """One item's state in one cell, up to the probe."""

    model_config = ConfigDict(frozen=True)

    item: str
    cell: str
    ids: list[int]
    texts: list[str]
    kv: list[str]
    """Whose K/V each token holds, as `StaleState.tokens` names it."""
    turns: list[PlacedTurn]
    after: list[tuple[str, str]]
    """The role and text of each turn that stands between the state and the probe."""

    @classmethod
    def of(cls, item: str, cell: str, conversation: Conversation) -> CellState:
        layout, state = conversation.layout, conversation.state
        placed = zip(layout.messages, layout.places, strict=True)
        return cls(
            item=item,
            cell=cell,
            ids=list(state.ids),
            texts=layout.chat.pieces(state.ids),
            kv=[Holder(holder).name.lower() for holder in state.holders],
            turns=[PlacedTurn(turn["role"], place.start, place.stop) for turn, place in placed if place is not None],
            after=[(turn["role"], turn["content"]) for turn in layout.pending],
        )

    @property
    def is_stale(self) -> bool:
        return any(holder != FRESH for holder in self.kv)

    def last_text(self, role: str) -> str:
        """Of the last turn of that role, if there is one."""
        texts = ["".join(self.texts[turn.start : turn.end]) for turn in self.turns if turn.role == role]
        return texts[-1] if texts else ""


CELL_STATES = Table("cell_states.jsonl", CellState.model_validate, lambda row: (row.item, row.cell))


def stored_state(folder: Folder, item: str, cell: str) -> CellState:
    if (item, cell) not in folder[CELL_STATES]:
        raise KvspliceError(f"{folder.path / CELL_STATES.file} is missing, or lacks {item} in the cell {cell}.")
    return folder[CELL_STATES][item, cell]
