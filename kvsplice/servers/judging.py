"""The verdict on one series of trials."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kvsplice.client.verdict import ServerVerdict
from kvsplice.servers.changed_model import has_changed, old_model_p
from kvsplice.servers.conditions import Conditions
from kvsplice.servers.effects import Leaks, LogProbEffect, all_text, leaks, log_prob_effect, wording_p, words_named
from kvsplice.servers.rows import CheckSettings, Trial
from kvsplice.servers.scenarios import CHANGED_MODEL, REWRITTEN_REPLY, SCENARIOS, least_tokens
from kvsplice.servers.words import named

FALSE_ALARM_RATE = 0.001
# A model that seldom repeats a word in plain view would not repeat a stale one.
_LEAST_RECALL = 0.25
# The p under which answers to the histories are taken to depend on the draw.
_CONTROL_LEVEL = 0.01
# The second test of a first stage only chooses leads, and is of use if it can reach this.
_LEAD_LEVEL = 0.1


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
    """One series of a scenario's trials."""

    name: str
    verdict: ServerVerdict
    trials: int
    recalled: int
    """How many control answers name the word in plain view."""
    leaks: Leaks
    log_probs: LogProbEffect | None
    """None where the series was judged by text alone."""
    prompt_tokens: int | None
    cached_tokens: int | None
    """This and `prompt_tokens` are medians over the follow-ups, or None if the server reports none."""
    example: Example
    """The shortest trial that leaks, or else the first."""
    wording_p: float | None = None
    """Without log-probabilities, the test of whether the answers' wording depends on the draw."""
    untested_because: str = ""
    lead: int = 0
    """The number of the lead that the trials follow, or 0 for the first stage."""
    conditions: Conditions | None = None
    """None where they were drawn for each trial."""
    old_model_p: float | None = None
    """In `changed-model`, the test that stands in for that of naming the word."""

    @property
    def first_p(self) -> float:
        return self.leaks.p if self.old_model_p is None else self.old_model_p

    @property
    def second_p(self) -> float:
        return self.log_probs.p if self.log_probs else self.wording_p or 1


def level_of(settings: CheckSettings) -> float:
    """The rate of false alarms is shared equally among all the tests that can give STALE.

    A first stage has its test of text, and two more pool them all. Any other series has two tests. A lead's trials are
    new, so its tests are exact however it was chosen.
    """
    if settings.longest_tokens is None:
        return FALSE_ALARM_RATE / (2 * len(settings.planned))
    changed_model = 3 * (CHANGED_MODEL in settings.planned)
    return FALSE_ALARM_RATE / (len(settings.planned) + 2 + 2 * settings.most_leads + changed_model)


def generator_for(trials: Iterable[Trial]) -> np.random.Generator:
    """Seeded by the nonces, which are independent of the words, so that a folder always reads the same."""
    return np.random.default_rng([int(trial.nonce) for trial in trials])


def is_counted_whole(trials: Sequence[Trial], settings: CheckSettings) -> bool:
    """Whether the server's counts show that it cut none of these histories. A stream may end without a count."""
    counts = [(trial.history_tokens, settings.requests(trial).history) for trial in trials if trial.history_tokens]
    long_enough = bool(counts) and all(count >= least_tokens(history) for count, history in counts)
    return long_enough and (settings.fit is None or settings.fit.counted)


def judge_series(trials: Sequence[Trial], settings: CheckSettings) -> ScenarioResult:
    (name, lead), rng, level = trials[0].series, generator_for(trials), level_of(settings)
    paired = settings.is_paired(trials[0].series)
    in_text = leaks(trials, level, rng, paired=paired)
    in_log_probs = log_prob_effect(trials, _LEAD_LEVEL if paired else level, rng, paired=paired)
    texts = [trial.answer if paired else all_text(trial) for trial in trials]
    second_p = in_log_probs.p if in_log_probs else wording_p(texts, trials, rng, paired=paired)
    old_p = old_model_p(trials, rng) if name == CHANGED_MODEL else None
    is_stale = min(in_text.p if old_p is None else old_p, 1 if paired else second_p) <= level
    if name == CHANGED_MODEL and not has_changed(trials):
        # A cache may rightly outlive a command that changes nothing.
        is_stale, obstacle = False, "the command was not shown to change the model's answers"
    else:
        obstacle = "" if is_stale else _obstacle(trials, settings, rng, has_log_probs=bool(in_log_probs))
    return ScenarioResult(
        name=name,
        verdict=ServerVerdict.STALE if is_stale else ServerVerdict.UNTESTED if obstacle else ServerVerdict.NONE_FOUND,
        trials=len(trials),
        recalled=_recalled(trials),
        leaks=in_text,
        log_probs=in_log_probs,
        prompt_tokens=_median(trial.prompt_tokens for trial in trials),
        cached_tokens=_median(trial.cached_tokens for trial in trials),
        example=_example(trials, settings, in_text.lag),
        wording_p=None if in_log_probs else second_p,
        untested_because=obstacle,
        lead=lead,
        conditions=None if paired else trials[0].conditions,
        old_model_p=old_p,
    )


def _obstacle(
    trials: Sequence[Trial], settings: CheckSettings, rng: np.random.Generator, *, has_log_probs: bool
) -> str:
    """Why these trials could not have shown a fault, if they could not."""
    name, least, fit = trials[0].scenario, _LEAST_RECALL * len(trials), settings.fit
    if not has_log_probs and sum(bool(trial.answer.strip()) for trial in trials) < least:
        return "the answers are empty. A model that thinks first needs a larger --max-tokens"
    # Where the draw is a reply's length, only the reply itself can show that it made a difference.
    is_counted = has_log_probs and name != REWRITTEN_REPLY and is_counted_whole(trials, settings)
    # A server that cuts prompts still gets the word from the few short ones.
    long = [trial for trial in trials if name == REWRITTEN_REPLY or not _is_short(trial, settings)] or trials
    if not (name == CHANGED_MODEL or is_counted or _recalled(long) >= _LEAST_RECALL * len(long)):
        controls, paired = [trial.control for trial in long], settings.is_paired(trials[0].series)
        if wording_p(controls, long, rng, paired=paired) > _CONTROL_LEVEL:
            return "nothing shows that the secret reached the model. Try a larger context or --max-tokens"
    if fit and fit.reuses is False:
        return "the server reuses no prompt of any length that it takes, so its cache seems to be off"
    if fit and fit.reuses_by_time is False:
        return "a conversation that goes on is no faster than a new one, so the server's cache seems to be off"
    if trials[-1].cache_in_use is False:
        too_small = "the cache does not hold all the prompts that were sent before the command"
        return too_small if name == CHANGED_MODEL else "the server's cache was no longer in use by the last trial"
    return ""


def _is_short(trial: Trial, settings: CheckSettings) -> bool:
    """By what both trials of a pair share."""
    own, usual = trial.conditions, settings.scope.passage_tokens
    passages = (own.passage_tokens or usual) * SCENARIOS[trial.scenario].passages
    return passages + own.lead_tokens + own.gap_tokens + own.kept_tokens < usual


def _recalled(trials: Sequence[Trial]) -> int:
    return sum(bool(named(trial.control, [trial.word])) for trial in trials)


def _example(trials: Sequence[Trial], settings: CheckSettings, lag: int) -> Example:
    leaking = np.flatnonzero(np.diagonal(words_named(trials), -lag)).tolist()
    source = min(leaking, key=lambda index: least_tokens(settings.requests(trials[index]).history), default=0)
    word, shown = trials[source].word, trials[source + lag]
    answer = next((answer.text for answer in shown.answers if named(answer.text, [word])), shown.answer)
    return Example(word, shown.control, answer, source)


def _median(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return statistics.median_low(known) if known else None
