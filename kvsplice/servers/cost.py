"""What a check has still to send."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from kvsplice.servers.changed_model import CANARY_REQUESTS
from kvsplice.servers.conditions import Conditions
from kvsplice.servers.exchange import requests_of
from kvsplice.servers.fitting import FITTING_REQUESTS
from kvsplice.servers.rows import LEADS, TRIALS, CheckFolder, CheckSettings, Series, Trial
from kvsplice.servers.scenarios import CHANGED_MODEL, SCENARIOS, least_tokens

# What the fit and both stages may take beyond `FITTING_REQUESTS`, for each of a series' trials: this much, and this
# much more for each scenario.
_ALLOWANCE, _ALLOWANCE_PER_SCENARIO = 11, 3.45


@dataclass(frozen=True)
class CheckCost:
    requests: int
    """The most that are still to be sent, not counting retries."""
    trials: int
    """Still to be run in the first stage."""
    stored_trials: int
    prompt_tokens: int
    """Roughly, if all those requests are sent."""
    commands: int
    """The most times that the user's command is still to run."""


def cost_of(stored: CheckFolder, settings: CheckSettings, *, knows_the_model: bool) -> CheckCost:
    left = {
        name: settings.first_stage(name)[len(stored.of(Series(name))) :]
        for name in settings.planned
        if not stored.is_over(Series(name))
    }
    trials = [(name, conditions) for name, plan in left.items() for conditions in plan]
    requests = sum(requests_of(*trial) for trial in trials)
    if settings.most_leads and not (stored.header and stored.header.leads_followed):
        spent = _spent_on(stored[TRIALS].values())
        changed_model = len(left.get(CHANGED_MODEL, ())) * requests_of(CHANGED_MODEL, Conditions())
        requests = _allowance(stored, settings) - spent + changed_model
    elif not stored.header:
        requests += FITTING_REQUESTS
    commands = 0
    if CHANGED_MODEL in settings.planned and not stored.is_settled(CHANGED_MODEL):
        # The server is asked whether it is up after each run of the command.
        commands = 1 + settings.trials
        requests += settings.trials * requests_of(CHANGED_MODEL, Conditions()) + CANARY_REQUESTS + commands
    if requests:
        requests += not knows_the_model
    sampled = trials or [(settings.planned[0], conditions) for conditions in settings.first_stage(settings.planned[0])]
    lengths = [
        least_tokens(messages)
        for name, conditions in sampled
        for messages in SCENARIOS[name].requests(settings.draw("", 0, "0", conditions))[:2]
    ]
    prompt_tokens = requests * sum(lengths) // len(lengths)
    return CheckCost(requests, len(trials), len(stored[TRIALS]), prompt_tokens, commands)


def second_stage(stored: CheckFolder) -> int:
    """It may take all the requests that the first leaves, so that a check's cost is known before it is fitted."""
    first_stage = (trial for trial in stored[TRIALS].values() if not trial.lead)
    return _allowance(stored, stored.begun.settings) - _spent_on(first_stage)


def second_stage_left(stored: CheckFolder) -> int:
    claimed = sum(lead.trials * requests_of(lead.scenario, lead.conditions) for lead in stored[LEADS].values())
    return second_stage(stored) - claimed


def _spent_on(trials: Iterable[Trial]) -> int:
    return sum(requests_of(trial.scenario, trial.conditions) for trial in trials)


def _allowance(stored: CheckFolder, settings: CheckSettings) -> int:
    """For the trials that hide a word, and for the fit if that is still to come."""
    scenarios = len({*settings.scenarios} - {CHANGED_MODEL})
    whole = FITTING_REQUESTS + round(settings.trials * (_ALLOWANCE + _ALLOWANCE_PER_SCENARIO * scenarios))
    direct_tests = sum(trial.cache_in_use is not None for trial in stored[TRIALS].values())
    return whole - (fit.requests + fit.retest_requests * direct_tests if (fit := settings.fit) else 0)
