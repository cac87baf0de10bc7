"""What stands around the one exchange that is spliced."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, order=True)
class Turn:
    role: Literal["user", "assistant"]
    content: str


@dataclass(frozen=True, order=True)
class Surroundings:
    """A system prompt, the turns `before` the question, and those `after` the reply, which precede the probe."""

    system: str = ""
    before: tuple[Turn, ...] = ()
    after: tuple[Turn, ...] = ()


ALONE = Surroundings()
