"""Chooses the first stage's most suspect trials, whose conditions the second stage tries anew.

Nothing here is a test. A poor choice can miss a fault, and can never raise a false alarm.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations
from typing import NamedTuple

from rapidfuzz.distance import Prefix

from kvsplice.servers.conditions import Conditions
from kvsplice.servers.effects import LAGS, all_text, distance, words_named
from kvsplice.servers.judging import judge_series
from kvsplice.servers.rows import CheckSettings, Trial
from kvsplice.servers.words import KINDS, named

_MOST_LEADS, _LEADS_PER_SCENARIO, _SUSPECTS_PER_SCENARIO = 6, 2, 6
# Suspicion is in nats of surprise, so that signs can be added. These are rough weights.
_EXCESS_REUSE, _LAGGED_LEAK, _PER_LOG_GAP, _LARGEST_GAP = 6.0, 0.4, 2.0, 6.0
_SECOND_LOOK, _LEAK_AGAIN, _PER_EARLIER_SUSPECT = 6.0, 1.5, 0.2
SECOND_LOOK_TRIALS, SECOND_LOOK_SHARE = 4, 0.5
_LEAST_GAP = 1e-4
_NAMES_THE_WORD = "an answer named the hidden word"


class Suspect(NamedTuple):
    suspicion: float
    scenario: str
    conditions: Conditions
    reason: str


def most_leads(scenarios: int) -> int:
    return min(_MOST_LEADS, _LEADS_PER_SCENARIO * scenarios)


def suspects_of(first_stages: Sequence[Sequence[Trial]], settings: CheckSettings) -> list[Suspect]:
    trials = list(chain(*first_stages))
    guesses = Counter(word for trial in trials for word in named(all_text(trial), chain(*KINDS)))
    chances = {word: count / len(trials) for word, count in guesses.items()}
    suspects = ranked(suspect for own in first_stages for suspect in _suspects(own, settings, chances))
    return suspects[: _SUSPECTS_PER_SCENARIO * len(first_stages)]


def ranked(suspects: Iterable[Suspect]) -> list[Suspect]:
    """The most suspect first. A scenario's further suspects count for less, so that one cannot take every lead."""
    earlier = Counter[str]()
    weighed = []
    for suspect in sorted(suspects, key=lambda suspect: -suspect.suspicion):
        weighed.append((suspect.suspicion / (1 + _PER_EARLIER_SUSPECT * earlier[suspect.scenario]), suspect))
        earlier[suspect.scenario] += 1
    return [suspect for _, suspect in sorted(weighed, key=lambda pair: -pair[0])]


def after_a_second_look(suspect: Suspect, trials: Sequence[Trial]) -> Suspect:
    """A lucky guess or an outlier does not come again. A fault names the word again, or parts the two kinds."""
    leaks = int(words_named(trials).trace())
    gaps: dict[bool, list[float]] = {True: [], False: []}
    for one, other in combinations(trials, 2):
        gaps[one.kind == other.kind].append(distance(one.answers[0], other.answers[0]))
    parting = _surprise(min(gaps[False]), max(_LEAST_GAP, statistics.fmean(gaps[True])))
    return suspect._replace(suspicion=suspect.suspicion + _SECOND_LOOK * (_LEAK_AGAIN * leaks + parting))


def _suspects(trials: Sequence[Trial], settings: CheckSettings, chances: dict[str, float]) -> Iterator[Suspect]:
    """A gap within a pair makes both of its trials suspects. `chances` says how often answers name each word anyway."""
    pairs = list(zip(trials[0::2], trials[1::2], strict=True))
    gaps = [distance(one.answers[0], other.answers[0]) for one, other in pairs]
    # Distances with and without log-probabilities are on different scales.
    is_scored = [any(one.log_probs) and any(other.log_probs) for one, other in pairs]
    usual = {
        kind: max(_LEAST_GAP, statistics.median(gap for gap, own in zip(gaps, is_scored, strict=True) if own == kind))
        for kind in set(is_scored)
    }
    trend = -math.log(judge_series(trials, settings).second_p)
    for pair, gap, kind in zip(pairs, gaps, is_scored, strict=True):
        shared = {"a pair's answers lay unusually far apart": _surprise(gap, usual[kind]) / (1 if kind else 2)}
        if gap >= usual[kind]:
            shared["the scenario's answers leant with the word's kind"] = trend
        suspects = (_suspect(trial, trials, settings, chances, shared, usual.get(True)) for trial in pair)
        yield from (suspect for suspect in suspects if suspect.suspicion > 0)


def _suspect(
    trial: Trial,
    trials: Sequence[Trial],
    settings: CheckSettings,
    chances: dict[str, float],
    shared: dict[str, float],
    usual_gap: float | None,
) -> Suspect:
    def surprise_of(text: str, source: Trial) -> float:
        return -math.log(chances[source.word]) if named(text, [source.word]) else 0

    earlier = trials[max(0, trial.index - max(LAGS)) : trial.index]
    first, *others = trial.answers
    repeated = [other for other in others if any(other.log_probs)] if settings.takes_risks and usual_gap else []
    in_others = {
        _NAMES_THE_WORD: 0 if surprise_of(first.text, trial) else surprise_of(all_text(trial), trial),
        "a repeated follow-up got another answer": max(
            (_surprise(distance(first, other), usual_gap or 0) for other in repeated), default=0
        ),
    }
    in_first = {
        _NAMES_THE_WORD: surprise_of(first.text, trial),
        "an answer named an earlier trial's word": _LAGGED_LEAK
        * max((surprise_of(all_text(trial), source) for source in earlier), default=0),
        "the server reused more than the prompts share": _EXCESS_REUSE * _reuses_too_much(trial, settings),
    }
    signs = Counter[str]()
    for own in (shared, in_first, in_others):
        signs.update(own)
    # Repeats come after the follow-up, so they are worth their cost only where one of them may be the suspect.
    conditions = (
        trial.conditions
        if any(in_others.values()) or settings.scope.has_replicas
        else trial.conditions.without("repeats")
    )
    return Suspect(signs.total(), trial.scenario, conditions, signs.most_common(1)[0][0])


def _surprise(gap: float, usual: float) -> float:
    return min(_LARGEST_GAP, _PER_LOG_GAP * math.log(gap / usual)) if gap > usual else 0


def _reuses_too_much(trial: Trial, settings: CheckSettings) -> bool:
    """Whether the cached tokens leave fewer to compute than the follow-up has words after the prompts part."""
    requests = settings.requests(trial)
    if requests.manner == "together" or not (trial.cached_tokens and trial.prompt_tokens):
        return False
    history, follow_up = (" ".join(message["content"] for message in own).split() for own in requests[:2])
    return trial.prompt_tokens - trial.cached_tokens < len(follow_up) - Prefix.similarity(history, follow_up) - 1
