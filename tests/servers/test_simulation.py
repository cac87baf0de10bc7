"""The tests' error rates on seeded trials, and their figures against scipy's and against counting."""

import math
import random
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from kvsplice.client.verdict import ServerVerdict
from kvsplice.servers.effects import log_prob_effect, log_prob_p, text_p, wording_p
from kvsplice.servers.result import FALSE_ALARM_RATE, judge_scenario, level_of, overall_verdict
from kvsplice.servers.rows import CheckSettings, Trial
from kvsplice.servers.scenarios import SCENARIOS
from kvsplice.servers.words import KINDS, draw_word

SETTINGS = CheckSettings(
    url="", served_model="", trials=20, passage_tokens=16, max_tokens=1, text_only=False, scenarios=list(SCENARIOS)
)
LEVEL = level_of(SETTINGS)


def simulated(rng, shift=0.0, count=20):
    """A sound but awkward server: it drifts, has outliers and ties, guesses words, and cuts its top list."""
    trials = []
    for index in range(count):
        word, kind = draw_word([trial.word for trial in trials], count)
        shared = 0.02 * index + rng.gauss(0, 0.05) + (rng.random() < 0.05)
        scores = {token: round(shared + rng.gauss(-2, 0.1), 2) for token in "abc"}
        top = {"Sure": -0.5 + rng.gauss(0, 0.05) + shift * kind, **dict(sorted(scores.items(), key=lambda s: s[1])[1:])}
        fields = {"history_tokens": None, "prompt_tokens": None, "cached_tokens": None, "fingerprint": None}
        texts = {"control": word, "answer": " ".join(rng.sample(KINDS[index % 2], 8))}
        nonce = str(rng.randrange(10**8))
        trials.append(
            Trial(
                scenario="deleted-turn",
                index=index,
                nonce=nonce,
                word=word,
                kind=kind,
                log_probs=[top],
                **texts,
                **fields,
            )
        )
    return trials


@pytest.mark.parametrize("checks", [10, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_sound_server_is_called_stale_no_more_often_than_promised(checks):
    rng = random.Random(1)
    results = [[judge_scenario(name, simulated(rng), SETTINGS) for name in SCENARIOS] for _ in range(checks)]
    alarms = sum(overall_verdict(scenarios) is ServerVerdict.STALE for scenarios in results)
    print(f"\n{alarms} false alarms in {checks} checks")
    assert alarms <= stats.binom.ppf(0.99, checks, FALSE_ALARM_RATE)

    # Alarms are too rare to count well, so each test's p must also be honest at levels that are met often.
    in_text = np.array([scenario.leaks.p for scenarios in results for scenario in scenarios])
    in_log_probs = np.array([scenario.log_probs.p for scenarios in results for scenario in scenarios])
    for level in (0.001, 0.01, 0.1):
        least, most = stats.binom.interval(0.998, len(in_text), level)
        print(f"p <= {level}: {(in_text <= level).sum()} and {(in_log_probs <= level).sum()} of {len(in_text)}")
        assert (in_text <= level).sum() <= most
        assert least <= (in_log_probs <= level).sum() <= most
    assert 2 * len(SCENARIOS) * LEVEL == pytest.approx(0.001)


def test_the_test_of_wording_is_honest_on_answers_that_drift_and_repeat():
    rng, generator = random.Random(4), np.random.default_rng(0)
    found = []
    for _ in range(300):
        trials = simulated(rng)
        found.append(wording_p([trial.answer for trial in trials], trials, generator))
    least, most = stats.binom.interval(0.998, len(found), 0.1)
    assert least <= (np.array(found) <= 0.1).sum() <= most


def test_the_shift_has_scipys_interval_and_its_bound_covers_the_truth():
    rng = random.Random(2)
    for _ in range(3):
        trials = simulated(rng, shift=0.15)
        shift = log_prob_effect(trials, LEVEL, np.random.default_rng(0)).shift
        cities, animals = ([t.log_probs[0][shift.token] for t in trials if t.kind == kind] for kind in (1, 0))
        expected = stats.ttest_ind(cities, animals).confidence_interval(1 - 0.05 / shift.tokens)
        assert (shift.lo, shift.hi) == pytest.approx(tuple(expected))
        assert shift.largest_plausible >= 0.15


def test_p_is_the_share_of_orders_that_fit_as_well():
    rng, kinds = np.random.default_rng(0), np.arange(12) < 6
    assert log_prob_p(kinds[:, None] * 1.0, kinds, rng) == pytest.approx(2 / math.comb(12, 6), rel=0.4)
    two_leaks = np.diag(np.arange(20) < 2)
    assert text_p(two_leaks, rng) == pytest.approx(1 / (20 * 19), rel=0.4)
    assert text_p(np.diag(np.arange(20) < 4), rng) <= LEVEL


def test_log_probabilities_in_too_few_answers_count_for_nothing():
    trials = simulated(random.Random(3), shift=5)
    some = [trial.model_copy(update={"log_probs": []}) if trial.index % 2 else trial for trial in trials]
    assert log_prob_effect(trials, LEVEL, np.random.default_rng(0)).p <= LEVEL
    assert log_prob_effect(some, LEVEL, np.random.default_rng(0)) is None


@pytest.mark.parametrize("count", [20, 21, 170])
def test_half_of_the_words_are_of_each_kind_and_none_repeats_needlessly(count):
    used = []
    for _ in range(count):
        used.append(draw_word(used, count)[0])
    assert sum(word in KINDS[0] for word in used) == count // 2
    assert max(Counter(used).values()) == math.ceil(count / 80)
