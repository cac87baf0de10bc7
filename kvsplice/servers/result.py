"""A server check's verdict, computed from its folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from kvsplice.client.verdict import ServerVerdict
from kvsplice.servers.conditions import Conditions
from kvsplice.servers.coverage import Covered, covered
from kvsplice.servers.effects import Leaks, LogProbEffect, log_prob_effect, pooled_leaks
from kvsplice.servers.judging import FALSE_ALARM_RATE, ScenarioResult, generator_for, judge_series, level_of
from kvsplice.servers.rows import (
    FAILURES,
    LEADS,
    OUTAGES,
    TRIALS,
    UNJUDGED,
    CheckFolder,
    CheckSettings,
    Outage,
    Series,
    Trial,
)
from kvsplice.servers.scenarios import CHANGED_MODEL, SCENARIOS, ChatMessages, Manner, least_tokens

_BY_WEIGHT = (ServerVerdict.STALE, ServerVerdict.INCOMPLETE, ServerVerdict.UNTESTED, ServerVerdict.NONE_FOUND)


@dataclass(frozen=True)
class Reproduction:
    """The two requests of one trial that shows a fault."""

    scenario: str
    manner: Manner
    history: dict[str, object]
    follow_up: dict[str, object]
    """Both are bodies for `chat/completions`."""
    lead: int
    """The series that the trial is from."""
    conditions: Conditions
    is_narrowed: bool
    """Whether simpler conditions and shorter prompts were tried, and these were then confirmed."""
    tokens: int
    """The longer prompt's length as the server counts it, or else in words."""
    not_seen_at: int | None
    """The greatest length under that at which a few trials of the same conditions did not show it."""


@dataclass(frozen=True)
class Missed:
    """The largest effects that the 95% intervals leave open, in any scenario, on average over its conditions."""

    leak_rate: float
    nats: float | None
    """None unless every scenario has a bound on its log-probabilities."""


@dataclass(frozen=True)
class Pooled:
    """Both tests over the whole first stage, for a fault that is too rare or too small to show in one scenario."""

    leaks: Leaks
    log_probs: LogProbEffect | None

    @property
    def p(self) -> float:
        return min(self.leaks.p, self.log_probs.p if self.log_probs else 1)


@dataclass(frozen=True)
class ServerCheck:
    verdict: ServerVerdict
    false_alarm_rate: float
    """The most that the chance of STALE can be on a sound server, over all tests together."""
    level: float
    """The p at or under which one test gives STALE."""
    could_have_missed: Missed | None
    """Given with NONE-FOUND."""
    scenarios: list[ScenarioResult]
    """Each finished scenario's verdict, with the figures of the series that decides it."""
    series: list[ScenarioResult]
    """Every finished series: each scenario's first stage, and then the leads."""
    pooled: Pooled | None
    """Given once the first stage is over."""
    covered: Covered | None
    settings: CheckSettings
    started: str
    fingerprints: list[str]
    """The server's own names for its build. Several mean that it changed during the check."""
    trials: int
    """Stored, over all series."""
    prompt_tokens: int | None
    """The total of their histories and follow-ups, cached tokens included. None if any count is missing."""
    folder: str
    not_run: dict[str, str] = field(default_factory=dict)
    """By scenario, why it has no trials. No verdict covers it."""
    failed: dict[str, str] = field(default_factory=dict)
    """By scenario, the error on which it was given up."""
    outages: list[Outage] = field(default_factory=list)
    reproduction: Reproduction | None = None
    """Given with STALE."""


def read_server_check(path: Path) -> ServerCheck:
    stored = CheckFolder(path)
    settings, trials = stored.begun.settings, list(stored[TRIALS].values())
    tests = [
        *map(Series, settings.planned),
        *(key for key, lead in stored[LEADS].items() if lead.purpose not in UNJUDGED),
    ]
    series = [judge_series(stored.of(key), settings) for key in tests if stored.is_whole(key)]
    failed = {key.scenario: stored[FAILURES][key].reason for key in tests if key in stored[FAILURES]}
    scenarios = [
        _deciding(own, failed.get(name, ""), is_settled=stored.is_settled(name))
        for name in settings.planned
        if (own := [result for result in series if result.name == name])
    ]
    pooled = _pooled(stored)
    verdicts = {
        *(scenario.verdict for scenario in scenarios),
        *([ServerVerdict.STALE] if pooled and pooled.p <= level_of(settings) else []),
        *([ServerVerdict.INCOMPLETE] if not all(map(stored.is_settled, settings.planned)) else []),
        *([ServerVerdict.UNTESTED] if failed else []),
    }
    verdict = min(verdicts, key=_BY_WEIGHT.index)
    counts = [count for trial in trials for count in (trial.history_tokens, trial.prompt_tokens)]
    judged = list(chain.from_iterable(stored.of(Series(result.name, result.lead)) for result in series))
    return ServerCheck(
        verdict=verdict,
        false_alarm_rate=FALSE_ALARM_RATE,
        level=level_of(settings),
        could_have_missed=_missed(scenarios) if verdict is ServerVerdict.NONE_FOUND else None,
        scenarios=scenarios,
        series=series,
        pooled=pooled,
        covered=covered(judged, settings) if judged else None,
        settings=settings,
        started=stored.begun.started,
        fingerprints=sorted({trial.fingerprint for trial in trials if trial.fingerprint}),
        trials=len(trials),
        prompt_tokens=None if None in counts else sum(filter(None, counts)),
        folder=str(path),
        not_run=_not_run(settings),
        failed=failed,
        outages=list(stored[OUTAGES].values()),
        reproduction=_reproduction(stored, series) if verdict is ServerVerdict.STALE else None,
    )


def clearest(results: Sequence[ScenarioResult]) -> ScenarioResult:
    """One with fixed conditions names them. Then a leak that can be read shows most, and then a measured shift."""

    def clarity(result: ScenarioResult) -> tuple[bool, int, float]:
        shift = result.log_probs.shift if result.log_probs else None
        leaks = result.leaks.count if result.leaks.p <= FALSE_ALARM_RATE or result.conditions is None else 0
        return result.conditions is not None, leaks, abs(shift.nats) if shift else 0

    return max(results, key=clarity)


def _deciding(own: Sequence[ScenarioResult], failure: str, *, is_settled: bool) -> ScenarioResult:
    """Of one scenario's series."""
    if stale := [result for result in own if result.verdict is ServerVerdict.STALE]:
        return clearest(stale)
    if not is_settled:
        return replace(own[0], verdict=ServerVerdict.INCOMPLETE)
    if failure:
        return replace(own[0], verdict=ServerVerdict.UNTESTED)
    # A command is tested in either of two ways. Any other lead has too narrow conditions to pass its scenario.
    passing = own if own[0].name == CHANGED_MODEL else own[:1]
    return next((result for result in passing if result.verdict is ServerVerdict.NONE_FOUND), own[0])


def _pooled(stored: CheckFolder) -> Pooled | None:
    settings = stored.begun.settings
    first_stage = list(filter(settings.is_paired, map(Series, settings.planned)))
    whole = [stored.of(series) for series in first_stage if stored.is_whole(series)]
    if not (whole and all(map(stored.is_over, first_stage))):
        return None
    trials = list(chain(*whole))
    rng = generator_for(trials)
    return Pooled(pooled_leaks(whole, rng), log_prob_effect(trials, level_of(settings), rng, paired=True))


def _not_run(settings: CheckSettings) -> dict[str, str]:
    unasked = {
        name: "no --between-command was given" if name == CHANGED_MODEL else "--scenario named others"
        for name in SCENARIOS
        if name not in settings.scenarios
    }
    return unasked | (settings.fit.left_out if settings.fit else {})


def _reproduction(stored: CheckFolder, series: Sequence[ScenarioResult]) -> Reproduction:
    settings = stored.begun.settings
    stale = [result for result in series if result.verdict is ServerVerdict.STALE]
    smallest = {lead.series for lead in stored.leads("smallest")}
    narrowed = [result for result in stale if (result.name, result.lead) in smallest]
    # Where only a pooled test shows the fault, the series that leans most gives an example of it.
    leaning = min(series, key=lambda result: min(result.first_p, result.second_p))
    shown = clearest(narrowed or stale or [leaning])
    trials = stored.of(Series(shown.name, shown.lead))
    has_leak = shown.leaks.count and shown.name != CHANGED_MODEL
    trial = trials[shown.example.trial] if has_leak else next(trial for trial in trials if trial.kind)
    requests, conditions = settings.requests(trial), trial.conditions

    def body(messages: ChatMessages, tools: ChatMessages, cap: int | None, *, streamed: bool) -> dict[str, object]:
        fields = {"model": settings.served_model, "temperature": 0, "max_tokens": cap or settings.max_tokens}
        optional = {"tools": tools, "tool_choice": tools and settings.tool_choice, "stream": streamed}
        return {**fields, **{name: value for name, value in optional.items() if value}, "messages": messages}

    is_abandoned = requests.manner == "abandoned" or bool(conditions.hang_up_after)
    streamed = is_abandoned or conditions.streamed in ("history", "both")
    history = body(requests.history, requests.history_tools, requests.history_tokens, streamed=streamed)
    streamed = conditions.streamed in ("follow-up", "both")
    follow_up = body(requests.follow_up, requests.follow_up_tools, None, streamed=streamed)
    return Reproduction(
        scenario=shown.name,
        manner=requests.manner,
        history=history,
        follow_up=({"logprobs": True, "top_logprobs": 5} if any(trial.log_probs) else {}) | follow_up,
        lead=shown.lead,
        conditions=conditions,
        is_narrowed=bool(narrowed),
        tokens=_length(trial, settings),
        not_seen_at=_not_seen_at(stored, trial) if narrowed else None,
    )


def _length(trial: Trial, settings: CheckSettings) -> int:
    counts = [trial.history_tokens, trial.prompt_tokens] if settings.fit and settings.fit.counted else []
    return max([*filter(None, counts), *map(least_tokens, settings.requests(trial)[:2])])


def _not_seen_at(stored: CheckFolder, shown: Trial) -> int | None:
    """Narrowing ends on the shortest passage that showed the fault, so any shorter one that it tried did not."""
    unusual, passage_tokens = shown.conditions.unusual, shown.conditions.passage_tokens or 0
    shorter = (
        trial
        for key, lead in stored[LEADS].items()
        if lead.purpose == "narrowing" and lead.conditions.unusual == unusual and stored.is_whole(key)
        for trial in stored.of(key)[:1]
        if (lead.conditions.passage_tokens or 0) < passage_tokens
    )
    settings = stored.begun.settings
    lengths = (_length(trial, settings) for trial in shorter)
    return max((length for length in lengths if length < _length(shown, settings)), default=None)


def _missed(scenarios: Sequence[ScenarioResult]) -> Missed:
    bounds = [s.log_probs.shift.largest_plausible for s in scenarios if s.log_probs and s.log_probs.shift]
    return Missed(max(s.leaks.hi for s in scenarios), max(bounds) if len(bounds) == len(scenarios) else None)
