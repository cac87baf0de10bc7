"""A check's options, and the settings that they give."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from kvsplice.servers.fitting import DEFAULT_LONGEST, DEFAULT_PASSAGE
from kvsplice.servers.leads import most_leads
from kvsplice.servers.rows import DEFAULT_TRIALS, CheckSettings
from kvsplice.servers.scenarios import CHANGED_MODEL, SCENARIOS

DEFAULT_MAX_TOKENS = 12


@dataclass(frozen=True)
class CheckDesign:
    """What a user may give. A field of `CheckSettings` that is left out is the folder's, or else its default."""

    scenarios: Sequence[str] = ()
    trials: int | None = None
    passage_tokens: int | None = None
    longest_tokens: int | None = None
    context_tokens: int | None = None
    max_tokens: int | None = None
    text_only: bool = False
    risky: bool = False
    between_command: str | None = None
    """It is never stored, since it may hold a key, and a folder must never run anything."""

    @property
    def given(self) -> dict[str, Any]:
        named_ones = [*self.scenarios, *([CHANGED_MODEL] if self.scenarios and self.between_command else [])]
        # The first stage's trials come in pairs.
        trials = self.trials and self.trials + self.trials % 2
        fields = asdict(self) | {
            "trials": trials,
            "scenarios": [name for name in SCENARIOS if name in named_ones],
            "between_command": None,
        }
        return {name: value for name, value in fields.items() if value}

    def settings(self, url: str) -> CheckSettings:
        """Of a new check."""
        fields = {
            "trials": DEFAULT_TRIALS,
            "passage_tokens": DEFAULT_PASSAGE,
            "longest_tokens": DEFAULT_LONGEST,
            "max_tokens": DEFAULT_MAX_TOKENS,
            "text_only": False,
            "scenarios": [name for name in SCENARIOS if name != CHANGED_MODEL or self.between_command],
            **self.given,
        }
        leads = most_leads(len({*fields["scenarios"]} - {CHANGED_MODEL}))
        return CheckSettings(url=url, served_model="", most_leads=leads, seed=secrets.randbits(32), **fields)
