"""Looks for the simplest conditions and the shortest prompts that still show a fault."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from kvsplice.servers.conditions import SHORTEST_PASSAGE, Conditions
from kvsplice.servers.effects import all_text, log_prob_effect, wording_p, words_named
from kvsplice.servers.judging import ScenarioResult, generator_for
from kvsplice.servers.rows import Trial
from kvsplice.servers.scenarios import SCENARIOS

# Of the 35 ways to split eight trials in two, the true one fits best by chance with a p of .029.
_SPLIT_TRIALS, _SPLIT_LEVEL = 8, 0.045
KEPT_BACK = 8
"""Once a fault is found, further leads leave this many requests for each of a series' trials, to narrow it down."""
_MISSED_LEAK = 0.05
_BISECTIONS = 4
_LENGTHS = ("lead_tokens", "gap_tokens", "kept_tokens")
_LEAST = {
    "passage_tokens": SHORTEST_PASSAGE,
    "lead_tokens": 1,
    "gap_tokens": 1,
    "kept_tokens": 1,
    "generated_tokens": 1,
    "hang_up_after": 1,
}


def narrowed(scenario: str, conditions: Conditions, shows: Callable[[Conditions], bool]) -> Conditions:
    """Drops each condition that the fault does not need, and then shortens what is left.

    `shows` tries some conditions on the server, and says False once nothing is left to spend.
    """

    def without(*names: str) -> Conditions:
        # The prompts keep their length, in case that is what the fault needs.
        freed = sum(getattr(conditions, name) for name in _LENGTHS if name in names) // SCENARIOS[scenario].passages
        return conditions.without(*names).but(
            passage_tokens=conditions.passage_tokens and conditions.passage_tokens + freed
        )

    if len(conditions.unusual) > 1 and shows(plain := without(*conditions.unusual)):
        conditions = plain
    for name in reversed(conditions.unusual):
        if shows(simpler := without(name)):
            conditions = simpler
    for name, least in _LEAST.items():
        if (getattr(conditions, name) or 0) > least:
            conditions = _shortened(conditions, name, least, shows)
    return conditions


def _shortened(conditions: Conditions, name: str, least: int, shows: Callable[[Conditions], bool]) -> Conditions:
    """By bisection on a log scale."""
    too_short, enough = least, getattr(conditions, name)
    if shows(shortest := conditions.but(**{name: least})):
        return shortest
    for _ in range(_BISECTIONS):
        middle = round(math.sqrt(too_short * enough))
        if too_short < middle < enough:
            too_short, enough = (too_short, middle) if shows(conditions.but(**{name: middle})) else (middle, enough)
    return conditions.but(**{name: enough})


def step_trials(found: ScenarioResult) -> int:
    """How many trials a step needs, to see again the fault that was `found`."""
    if not _is_in_text(found):
        return _SPLIT_TRIALS
    enough = math.log(_MISSED_LEAK) / math.log(1 - min(found.leaks.rate, 0.8))
    return found.leaks.lag + min(_SPLIT_TRIALS, math.ceil(enough))


def shows_again(trials: Sequence[Trial], found: ScenarioResult) -> bool:
    """A quick look, and no test: a whole series confirms what the steps end on."""
    if _is_in_text(found):
        return bool(words_named(trials).trace(-found.leaks.lag))
    rng = generator_for(trials)
    effect = log_prob_effect(trials, 2 * _SPLIT_LEVEL, rng)
    return (effect.p if effect else wording_p(list(map(all_text, trials)), trials, rng)) <= _SPLIT_LEVEL


def _is_in_text(found: ScenarioResult) -> bool:
    return found.leaks.p <= found.second_p or found.leaks.rate >= 0.5
