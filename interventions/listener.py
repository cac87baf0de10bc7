"""How a caller hears about work that is under way."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Listener:
    """`on_status` hears of waits, such as a queue. `on_progress` hears how much of the current job is done."""

    on_status: Callable[[str], None] = lambda status: None
    on_progress: Callable[[float], None] = lambda amount: None

    def counting(self, units: float) -> Listener:
        """The listener for a job of `units` units, which reports the share of itself that is done."""
        return replace(self, on_progress=lambda share: self.on_progress(share * units))


SILENT = Listener()
