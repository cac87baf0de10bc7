"""A server check's folder: its settings, and its trials as JSON Lines."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, ValidationError

from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.document import describe_mistakes
from kvsplice.provenance import VERSION
from kvsplice.servers.scenarios import SCENARIOS
from kvsplice.store.files import append_lines, locked, mend_tail, replace_json
from kvsplice.store.run import read_lines

RECORD, TRIALS = "server_check.json", "server_trials.jsonl"
FORMAT_VERSION = 1
# With fewer, even a perfect split of the log-probabilities would not reliably reach the level.
MIN_TRIALS, MAX_TRIALS = 20, 2000

Record = TypeVar("Record", bound=BaseModel)


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Settings(_Stored):
    """Fixed before the first trial. Adding trials after seeing a result would raise the chance of a false STALE."""

    url: str
    served_model: str
    trials: int = Field(ge=MIN_TRIALS, le=MAX_TRIALS)
    """For each scenario."""
    passage_tokens: int
    max_tokens: int
    text_only: bool


class CheckRecord(_Stored):
    format_version: int
    kvsplice: str
    started: str
    """In UTC, as ISO 8601."""
    settings: Settings


class Trial(_Stored):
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


class CheckFolder:
    """What a folder holds. `record` is None before a check has begun."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = read_record(path / RECORD, CheckRecord, FORMAT_VERSION)
        if self.record is None and (path / TRIALS).exists():
            raise KvspliceError(f"{path} holds {TRIALS} but no {RECORD}. Choose another --out.")
        self.trials = list(read_lines(path / TRIALS, Trial.model_validate))
        counts: Counter[str] = Counter()
        for trial in self.trials:
            planned = self.record.settings.trials if self.record and trial.scenario in SCENARIOS else 0
            if not trial.index == counts[trial.scenario] < planned:
                raise KvspliceError(f"{path / TRIALS} is damaged: trial {trial.index} of {trial.scenario} is astray.")
            counts[trial.scenario] += 1

    def of(self, scenario: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.scenario == scenario]

    def pending(self, trials: int) -> list[str]:
        """The scenario of each trial still to run, in order."""
        return [name for name in SCENARIOS for _ in range(trials - len(self.of(name)))]

    def require(self, **settings: object) -> None:
        """Refuse a folder whose check has other settings."""
        if self.record and (differences := differing_settings(self.record.settings, settings)):
            raise KvspliceError(
                f"{self.path} holds a check with {differences}. "
                "A check cannot change or grow once begun: match it, or choose another --out."
            )

    def add(self, trial: Trial, settings: Settings) -> None:
        """The first trial fixes the settings, so a mistyped model or a refused option does not tie the folder."""
        self.require(**settings.model_dump())
        if self.record is None:
            started = datetime.now(UTC).isoformat(timespec="seconds")
            self.record = CheckRecord(
                format_version=FORMAT_VERSION, kvsplice=VERSION, started=started, settings=settings
            )
            replace_json(self.path / RECORD, self.record)
        append_lines(self.path / TRIALS, [trial])
        self.trials.append(trial)


@contextmanager
def open_for_writing(path: Path) -> Iterator[CheckFolder]:
    with locked(path):
        folder = CheckFolder(path)
        if (path / TRIALS).exists():
            mend_tail(path / TRIALS)
        yield folder


def is_server_check(path: Path) -> bool:
    return (path / RECORD).is_file()


def differing_settings(stored: BaseModel, asked: Mapping[str, object]) -> str:
    """In words. Empty if all that was asked for is as stored."""
    return "; ".join(
        f"{name.replace('_', ' ')} {getattr(stored, name)}, not {ours}"
        for name, ours in asked.items()
        if getattr(stored, name) != ours
    )


def read_record(path: Path, shape: type[Record], newest_format: int) -> Record | None:
    if not path.exists() and not path.is_symlink():
        return None
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > newest_format:
            raise KvspliceError(f"{path} has format {version}, which needs a newer kvsplice.")
        return shape.model_validate(stored)
    except (ValueError, OSError) as error:
        cause = describe_mistakes(error) if isinstance(error, ValidationError) else error
        raise KvspliceError(f"{path} is damaged, or is not from kvsplice: {cause}.") from None
