"""Whether anything of the old model is still read, after the user's own command has changed it.

A draw says whether the old model reads a trial's prompt or another job's. On a sound server, the new model's answer
does not depend on that. Where the old K/V are reused, it lies nearer to what the old model says.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.special import bdtrc

from kvsplice.client.filler import new_nonce
from kvsplice.client.server import Server
from kvsplice.servers.effects import distance, kinds_of, log_prob_p
from kvsplice.servers.exchange import Replies, as_answer, as_trial
from kvsplice.servers.rows import CheckSettings, Series, Trial
from kvsplice.servers.scenarios import CHANGED_MODEL, SCENARIOS, Draw, other_job, reworded

CANARY_REQUESTS = 2
_CHANGE_LEVEL = 0.01


def around_the_command(
    server: Server, settings: CheckSettings, command: str, series: Series, draws: Sequence[Draw], first_index: int
) -> list[Trial]:
    """Every draw's history, then the command once, and then every follow-up."""
    ask = partial(server.ask, max_tokens=settings.max_tokens, log_probs=not settings.text_only)
    requests = [SCENARIOS[CHANGED_MODEL].requests(draw) for draw in draws]
    references = [ask(other_job(draw, 2)) for draw in draws]
    # With several histories, a first prompt that is still cached after them shows that the cache can hold them all.
    canary = other_job(draws[0]._replace(nonce=new_nonce()), 0) if len(draws) > 1 else None
    if canary:
        ask(canary)
    histories = [ask(own.history) for own in requests]
    holds_all = None
    if canary and settings.fit and settings.fit.reuses:
        holds_all = 2 * (ask(reworded(canary, 1)).cached_tokens or 0) >= draws[0].passage_tokens
    server.run_command(command, "The command of --between-command")
    trials = []
    for place, (draw, own, reference, history) in enumerate(zip(draws, requests, references, histories, strict=True)):
        trial = as_trial(series, first_index + place, draw, Replies(history, ask(own.follow_up), []))
        old_answers = [as_answer(reference), as_answer(history)]
        trials.append(trial.model_copy(update={"old_answers": old_answers, "cache_in_use": holds_all}))
    return trials


def old_model_p(trials: Sequence[Trial], rng: np.random.Generator) -> float:
    """Whether an answer's distance from the old model's depends on whether that model had read its prompt."""
    distances = np.array([[distance(trial.old_answers[0], trial.answers[0])] for trial in trials])
    return log_prob_p(distances, kinds_of(trials), rng) if np.ptp(distances) else 1.0


def has_changed(trials: Sequence[Trial]) -> bool:
    """Whether the command moves an answer further than another nonce does, on prompts that no cache held."""
    further = [
        distance(trial.old_answers[0], trial.answers[0]) > distance(*trial.old_answers)
        for trial in trials
        if not trial.kind
    ]
    return bool(bdtrc(sum(further) - 1, len(further), 0.5) <= _CHANGE_LEVEL)
