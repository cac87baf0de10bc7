"""A server check's folder: its settings, and its trials as JSON Lines."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Literal

from pydantic import Field, FiniteFloat, NonNegativeInt

from kvsplice.interventions.errors import KvspliceError
from kvsplice.servers.fitting import Fit
from kvsplice.servers.scenarios import SCENARIOS, Draw, Requests
from kvsplice.store.folder import Table
from kvsplice.store.server import Frozen, ServerFolder, ServerHeader

# With fewer, even a perfect split of the log-probabilities would not reliably reach the level.
MIN_TRIALS, DEFAULT_TRIALS, MAX_TRIALS = 20, 24, 2000


class CheckSettings(Frozen):
    """A server check's design.

    It is fixed before the first trial. Adding trials after seeing a result would raise the chance of a false STALE.
    """

    url: str
    served_model: str
    trials: int = Field(ge=MIN_TRIALS, le=MAX_TRIALS)
    """For each scenario."""
    passage_tokens: int
    max_tokens: int
    text_only: bool
    scenarios: list[str]
    """Those that were asked for."""
    context_tokens: int | None = None
    fit: Fit | None = None
    """How the prompts were fitted to the server, if they have been."""

    @property
    def planned(self) -> list[str]:
        """The scenarios that are run."""
        return [name for name in self.scenarios if not (self.fit and name in self.fit.left_out)]

    def requests(self, scenario: str, word: str, kind: int, nonce: str) -> Requests:
        sizes = (self.fit.passage_tokens, self.fit.fillers) if self.fit else (self.passage_tokens, 0)
        return SCENARIOS[scenario](Draw(word, kind, nonce, *sizes))


class Trial(Frozen):
    """One history that held a word, and the follow-up from which the word was gone."""

    scenario: str
    index: NonNegativeInt
    nonce: str = Field(pattern="^[0-9]{1,18}$")
    word: str
    kind: Literal[0, 1]
    """The word's group: 0 for an animal, 1 for a city."""
    control: str
    """The answer to the history, in which the word was still visible."""
    answer: str
    """The answer to the follow-up, after any reasoning."""
    log_probs: list[dict[str, FiniteFloat]]
    """The follow-up's likeliest tokens, at each of its first positions."""
    history_tokens: int | None
    prompt_tokens: int | None
    cached_tokens: int | None
    """This and `prompt_tokens` are the follow-up's, as the server reports them."""
    fingerprint: str | None


TRIALS = Table("server_trials.jsonl", Trial.model_validate, lambda trial: (trial.scenario, trial.index))


class CheckFolder(ServerFolder[CheckSettings]):
    HEADER, ROWS, SHAPE, HOLDS = "server_check.json", TRIALS, ServerHeader[CheckSettings], "server check"

    def __init__(self, path: Path, *, writable: bool = False) -> None:
        super().__init__(path, writable=writable)
        if unknown := self.header and set(self.header.settings.scenarios) - {*SCENARIOS}:
            raise KvspliceError(f"{path} has the scenario {min(unknown)!r}, which needs a newer kvsplice.")
        counts: Counter[str] = Counter()
        for trial in self[TRIALS].values():
            planned = self.begun.settings.trials if trial.scenario in self.begun.settings.planned else 0
            if not trial.index == counts[trial.scenario] < planned:
                raise KvspliceError(
                    f"{path / TRIALS.file} is damaged: trial {trial.index} of {trial.scenario} is astray."
                )
            counts[trial.scenario] += 1

    def of(self, scenario: str) -> list[Trial]:
        return [trial for trial in self[TRIALS].values() if trial.scenario == scenario]
