"""A server check's verdict, computed from its folder."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kvsplice.client.verdict import ServerVerdict
from kvsplice.servers.effects import Leaks, LogProbEffect, leaks, log_prob_effect, wording_p, words_named
from kvsplice.servers.fitting import least_tokens
from kvsplice.servers.rows import TRIALS, CheckFolder, CheckSettings, Trial
from kvsplice.servers.scenarios import REWRITTEN_REPLY, SCENARIOS, Manner
from kvsplice.servers.words import named

FALSE_ALARM_RATE = 0.001
# A model that seldom repeats a word in plain view would not repeat a stale one.
_LEAST_RECALL = 0.25
# The p under which answers to the histories are taken to depend on the draw.
_CONTROL_LEVEL = 0.01


@dataclass(frozen=True)
class Example:
    word: str
    """The word that was hidden."""
    control: str
    """The answer while the trial's own word was visible."""
    answer: str
    """The answer once it was gone."""
    trial: int = 0
    """The index of the trial that hid the word."""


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
    wording_p: float | None = None
    """Without log-probabilities, the test of whether the answers' wording depends on the draw."""
    untested_because: str = ""


@dataclass(frozen=True)
class Reproduction:
    """The two requests of one trial that shows a fault."""

    scenario: str
    manner: Manner
    history: dict[str, object]
    follow_up: dict[str, object]
    """Both are bodies for `chat/completions`."""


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
    not_run: dict[str, str] = field(default_factory=dict)
    """By scenario, why it has no trials. No verdict covers it."""
    reproduction: Reproduction | None = None
    """Given with STALE."""


def read_server_check(path: Path) -> ServerCheck:
    stored = CheckFolder(path)
    settings, trials = stored.begun.settings, stored[TRIALS].values()
    is_whole = len(trials) == settings.trials * len(settings.planned)
    scenarios = [judge_scenario(name, stored.of(name), settings) for name in settings.planned] if is_whole else []
    unasked = dict.fromkeys((name for name in SCENARIOS if name not in settings.scenarios), "--scenario named others")
    verdict = overall_verdict(scenarios)
    counts = [count for trial in trials for count in (trial.history_tokens, trial.prompt_tokens)]
    return ServerCheck(
        verdict=verdict,
        false_alarm_rate=FALSE_ALARM_RATE,
        level=level_of(settings),
        could_have_missed=_missed(scenarios) if verdict is ServerVerdict.NONE_FOUND else None,
        scenarios=scenarios,
        settings=settings,
        started=stored.begun.started,
        fingerprints=sorted({trial.fingerprint for trial in trials if trial.fingerprint}),
        trials=len(trials),
        prompt_tokens=None if None in counts else sum(filter(None, counts)),
        folder=str(path),
        not_run=unasked | (settings.fit.left_out if settings.fit else {}),
        reproduction=_reproduction(stored, scenarios),
    )


def level_of(settings: CheckSettings) -> float:
    """Each scenario has two tests, and the rate of false alarms is shared equally among them all."""
    return FALSE_ALARM_RATE / (2 * len(settings.planned))


def is_counted_whole(trials: Sequence[Trial], settings: CheckSettings) -> bool:
    """Whether the server's counts show that it cut none of these histories."""
    least = (least_tokens(settings.requests(t.scenario, t.word, t.kind, t.nonce).history) for t in trials)
    long_enough = all((trial.history_tokens or 0) >= count for trial, count in zip(trials, least, strict=True))
    return long_enough and (settings.fit is None or settings.fit.counted)


def judge_scenario(name: str, trials: Sequence[Trial], settings: CheckSettings) -> ScenarioResult:
    # Seeded by the nonces, which are independent of the words, so that a folder always reads the same.
    rng, level = np.random.default_rng([int(trial.nonce) for trial in trials]), level_of(settings)
    names = words_named(trials)
    in_text, in_log_probs = leaks(names, level, rng), log_prob_effect(trials, level, rng)
    second_p = in_log_probs.p if in_log_probs else wording_p([trial.answer for trial in trials], trials, rng)
    recalled, least = sum(bool(named(trial.control, [trial.word])) for trial in trials), _LEAST_RECALL * len(trials)
    # Where the draw is a reply's length, only the reply itself can show that it made a difference.
    reached = recalled >= least or (in_log_probs and name != REWRITTEN_REPLY and is_counted_whole(trials, settings))
    obstacle = ""
    if min(in_text.p, second_p) <= level:
        verdict = ServerVerdict.STALE
    else:
        if not in_log_probs and sum(bool(trial.answer.strip()) for trial in trials) < least:
            obstacle = "the answers are empty. A model that thinks first needs a larger --max-tokens"
        elif not reached and wording_p([trial.control for trial in trials], trials, rng) > _CONTROL_LEVEL:
            obstacle = "nothing shows that the secret reached the model. Try a larger context or --max-tokens"
        elif settings.fit and settings.fit.reuses is False:
            obstacle = "the server reuses no prompt of any length that it takes, so its cache seems to be off"
        verdict = ServerVerdict.UNTESTED if obstacle else ServerVerdict.NONE_FOUND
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
        example=Example(trials[source].word, shown.control, shown.answer, source),
        wording_p=None if in_log_probs else second_p,
        untested_because=obstacle,
    )


def overall_verdict(scenarios: Sequence[ScenarioResult]) -> ServerVerdict:
    verdicts = {scenario.verdict for scenario in scenarios}
    by_weight = (ServerVerdict.STALE, ServerVerdict.UNTESTED, ServerVerdict.NONE_FOUND)
    return next((verdict for verdict in by_weight if verdict in verdicts), ServerVerdict.INCOMPLETE)


def _reproduction(stored: CheckFolder, scenarios: Sequence[ScenarioResult]) -> Reproduction | None:
    stale = [scenario for scenario in scenarios if scenario.verdict is ServerVerdict.STALE]
    if not stale:
        return None
    # A leak that can be read shows most, and then a shift that can be measured.
    shown = max(
        stale, key=lambda s: (s.leaks.count, abs(s.log_probs.shift.nats) if s.log_probs and s.log_probs.shift else 0)
    )
    trials, settings = stored.of(shown.name), stored.begun.settings
    trial = trials[shown.example.trial] if shown.leaks.count else next(trial for trial in trials if trial.kind)
    history, follow_up, manner, cap = settings.requests(shown.name, trial.word, trial.kind, trial.nonce)
    shared = {"model": settings.served_model, "temperature": 0, "max_tokens": settings.max_tokens}
    asked = {"logprobs": True, "top_logprobs": 5} if shown.log_probs else {}
    return Reproduction(
        shown.name,
        manner,
        {**shared, "max_tokens": cap or settings.max_tokens, "messages": history},
        {**shared, **asked, "messages": follow_up},
    )


def _missed(scenarios: Sequence[ScenarioResult]) -> Missed:
    bounds = [s.log_probs.shift.largest_plausible for s in scenarios if s.log_probs and s.log_probs.shift]
    return Missed(max(s.leaks.hi for s in scenarios), max(bounds) if len(bounds) == len(scenarios) else None)


def _median(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return statistics.median_low(known) if known else None
