"""Where a bed's items come from, and which of them a run takes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

from kvsplice.beds.items.item import INSTRUCTIONS, Item
from kvsplice.beds.items.pool import Pool
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.prereg.entry import MAX_ITEMS


@dataclass(frozen=True)
class Sampling:
    """Which items to use. Without `items`, a bed takes its registered count."""

    pool: Pool
    items: int | None = None
    seed: int = 0
    item_set: int = 1
    replies: str = "natural"

    def __post_init__(self) -> None:
        if self.items is not None and self.items not in range(1, MAX_ITEMS + 1):
            raise KvspliceError(f"The number of items must be from 1 to the limit of {MAX_ITEMS:,}.")
        if self.item_set not in (1, 2):
            raise KvspliceError("The item set must be 1 or 2.")
        if self.replies not in INSTRUCTIONS:
            raise KvspliceError(f"Unknown replies {self.replies!r}: use {' or '.join(INSTRUCTIONS)}.")


@dataclass(frozen=True)
class Drawn:
    """The items that a source gives. A smaller draw is always the start of a larger one, so that a run can grow."""

    items: list[Item]
    dropped: dict[str, int] = field(default_factory=dict)
    """How many of the pool's rows cannot be used, by reason."""


class ItemSource(Protocol):
    @property
    def uses_pool(self) -> bool:
        """Whether the items are chats, so that the pool, layout and system prompt are part of a run's identity."""

    def obstacle(self, sampling: Sampling) -> str | None:
        """Why it has no such items, if it has none. The words follow the bed's name."""

    def kind(self, replies: str) -> str:
        """What the items' ids start with."""

    def draw(self, chat: Chat, sampling: Sampling, default_count: int) -> Drawn:
        """The first `sampling.items` items, or else `default_count`. The model is yet to write missing replies."""
