"""Cells whose states the user's own functions make."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from kvsplice.beds.core.cells import Cell
from kvsplice.beds.items.item import ChatTokens, Item
from kvsplice.interventions.states import State

from kvsplice.conversation.conversation import Conversation

StateMaker = Callable[[Item], Conversation]


@dataclass(frozen=True)
class PythonCell(Cell):
    """`code` is a hash of its function. A role is empty unless the plan gives it.

    A folder knows the cell by these alone. It has a `make` only while it is being run.
    """

    code: str = ""
    make: StateMaker | None = field(default=None, compare=False)
    made: Conversation | None = field(default=None, compare=False)

    def applies_to(self, item: Item) -> bool:
        return all(item.wording(role) for role in (self.visible, self.source) if role)

    def made_for(self, item: Item) -> PythonCell:
        assert self.make
        return replace(self, made=self.make(item))

    def stand_in(self) -> Cell:
        return Cell(self.name, self.visible or "original", self.visible or "original")

    def probed(self, tokens: ChatTokens, prompt: str) -> State:
        assert self.made
        return self.made.probed(prompt)
