"""A server check's verdict, computed from its folder."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np

from kvsplice.servers.effects import Leaks, LogProbEffect, leaks, log_prob_effect, words_named
from kvsplice.servers.records import TRIALS, CheckFolder, CheckSettings, Trial
from kvsplice.servers.scenarios import SCENARIOS, named

FALSE_ALARM_RATE = 0.001
# Each scenario has two tests, and the rate is shared equally among them all.
LEVEL = FALSE_ALARM_RATE / (2 * len(SCENARIOS))
# A model that seldom repeats a word in plain view would not repeat a stale one.
_LEAST_RECALL = 0.25


class ServerVerdict(StrEnum):
    STALE = "STALE"
    NONE_FOUND = "NONE-FOUND"
    UNTESTED = "UNTESTED"
    """The answers could not have shown a stale cache."""
    INCOMPLETE = "INCOMPLETE"
    """Trials are missing. Nothing is judged until the last, since each look would be a chance of a false alarm."""


@dataclass(frozen=True)
class Example:
    word: str
    """The word that was hidden."""
    control: str
    """The answer while the trial's own word was visible."""
    answer: str
    """The answer once it was gone."""


@dataclass(frozen=True)
class ScenarioResult:
    name: str
    verdict: ServerVerdict
    trials: int
    recalled: int
    """How many control answers name the word in plain view."""
    leaks: Leaks
    log_probs: LogProbEffect | None
    """None where the scenario was judged by text alone."""
    prompt_tokens: int | None
    cached_tokens: int | None
    """This and `prompt_tokens` are medians over the follow-ups, or None if the server reports none."""
    example: Example
    """The first leak, or else the first trial."""


@dataclass(frozen=True)
class Missed:
    """The largest effects that the 95% intervals leave open, in any scenario."""

    leak_rate: float
    nats: float | None
    """None unless every scenario has a bound on its log-probabilities."""


@dataclass(frozen=True)
class ServerCheck:
    verdict: ServerVerdict
    false_alarm_rate: float
    """The most that the chance of STALE can be on a sound server, over all scenarios together."""
    level: float
    """The p at or under which one test gives STALE."""
    could_have_missed: Missed | None
    """Given with NONE-FOUND."""
    scenarios: list[ScenarioResult]
    """Empty while the check is incomplete."""
    settings: CheckSettings
    started: str
    fingerprints: list[str]
    """The server's own names for its build. Several mean that it changed during the check."""
    trials: int
    """Stored, over all scenarios. Each took two requests."""
    prompt_tokens: int | None
    """The total of those requests, cached tokens included."""
    folder: str


def read_server_check(path: Path) -> ServerCheck:
    stored = CheckFolder(path)
    settings, trials = stored.begun.settings, stored[TRIALS].values()
    is_whole = len(trials) == settings.trials * len(SCENARIOS)
    scenarios = [judge_scenario(name, stored.of(name)) for name in SCENARIOS] if is_whole else []
    verdict = overall_verdict(scenarios)
    counts = [count for trial in trials for count in (trial.history_tokens, trial.prompt_tokens)]
    return ServerCheck(
        verdict=verdict,
        false_alarm_rate=FALSE_ALARM_RATE,
        level=LEVEL,
        could_have_missed=_missed(scenarios) if verdict is ServerVerdict.NONE_FOUND else None,
        scenarios=scenarios,
        settings=settings,
        started=stored.begun.started,
        fingerprints=sorted({trial.fingerprint for trial in trials if trial.fingerprint}),
        trials=len(trials),
        prompt_tokens=None if None in counts else sum(filter(None, counts)),
        folder=str(path),
    )


def judge_scenario(name: str, trials: Sequence[Trial]) -> ScenarioResult:
    # Seeded by the nonces, which are independent of the words, so that a folder always reads the same.
    rng = np.random.default_rng([int(trial.nonce) for trial in trials])
    names = words_named(trials)
    in_text, in_log_probs = leaks(names, LEVEL, rng), log_prob_effect(trials, LEVEL, rng)
    recalled = sum(bool(named(trial.control, [trial.word])) for trial in trials)
    answered = sum(bool(trial.answer.strip()) for trial in trials)
    if in_text.p <= LEVEL or (in_log_probs and in_log_probs.p <= LEVEL):
        verdict = ServerVerdict.STALE
    elif in_log_probs or min(recalled, answered) >= _LEAST_RECALL * len(trials):
        verdict = ServerVerdict.NONE_FOUND
    else:
        verdict = ServerVerdict.UNTESTED
    source = int(np.diagonal(names, -in_text.lag).argmax())
    shown = trials[source + in_text.lag]
    return ScenarioResult(
        name=name,
        verdict=verdict,
        trials=len(trials),
        recalled=recalled,
        leaks=in_text,
        log_probs=in_log_probs,
        prompt_tokens=_median(trial.prompt_tokens for trial in trials),
        cached_tokens=_median(trial.cached_tokens for trial in trials),
        example=Example(trials[source].word, shown.control, shown.answer),
    )


def overall_verdict(scenarios: Sequence[ScenarioResult]) -> ServerVerdict:
    verdicts = {scenario.verdict for scenario in scenarios}
    by_weight = (ServerVerdict.STALE, ServerVerdict.UNTESTED, ServerVerdict.NONE_FOUND)
    return next((verdict for verdict in by_weight if verdict in verdicts), ServerVerdict.INCOMPLETE)


def _missed(scenarios: Sequence[ScenarioResult]) -> Missed:
    bounds = [s.log_probs.shift.largest_plausible for s in scenarios if s.log_probs and s.log_probs.shift]
    return Missed(max(s.leaks.hi for s in scenarios), max(bounds) if len(bounds) == len(scenarios) else None)


def _median(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return statistics.median_low(known) if known else None
