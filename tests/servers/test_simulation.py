"""The tests' error rates on seeded trials, and their figures against scipy's and against counting."""

import math
import random
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from kvsplice.client.verdict import ServerVerdict
from kvsplice.servers.effects import log_prob_effect, log_prob_p, pooled_leaks, shuffle, text_p, wording_p
from kvsplice.servers.judging import FALSE_ALARM_RATE, judge_series, level_of
from kvsplice.servers.rows import CheckSettings, Trial
from kvsplice.servers.scenarios import SCENARIOS
from kvsplice.servers.words import KINDS, draw_word

SETTINGS = CheckSettings(
    url="", served_model="", trials=20, passage_tokens=16, max_tokens=1, text_only=False, scenarios=list(SCENARIOS)[:-2]
)
LEVEL = level_of(SETTINGS)


def simulated(rng, shift=0.0, count=20, paired=False):
    """A sound but awkward server: it drifts, has outliers and ties, guesses words, and cuts its top list."""
    trials = []
    for index in range(count):
        word, kind = draw_word([trial.word for trial in trials], count, paired=paired)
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
    results = [[judge_series(simulated(rng), SETTINGS) for _ in SETTINGS.planned] for _ in range(checks)]
    alarms = sum(ServerVerdict.STALE in {series.verdict for series in check} for check in results)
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
    assert 2 * len(SETTINGS.planned) * LEVEL == pytest.approx(0.001)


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
    two_leaks, freely = np.diag(np.arange(20) < 2), shuffle(np.arange(20) < 10, rng)
    assert text_p(two_leaks, freely) == pytest.approx(1 / (20 * 19), rel=0.4)
    assert text_p(np.diag(np.arange(20) < 4), freely) <= LEVEL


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


def test_the_tests_of_paired_trials_are_honest():
    rng, generator = random.Random(5), np.random.default_rng(0)
    found = {"log-probabilities": [], "wording": [], "pooled text": []}
    for _ in range(300):
        several = [simulated(rng, paired=True) for _ in range(2)]
        found["log-probabilities"].append(log_prob_effect(several[0], 0.1, generator, paired=True).p)
        found["wording"].append(wording_p([t.answer for t in several[1]], several[1], generator, paired=True))
        found["pooled text"].append(pooled_leaks(several, generator).p)
    least, most = stats.binom.interval(0.998, 300, 0.1)
    for name, values in found.items():
        # A count has few values, so its test is stricter than its level.
        assert (0 if name == "pooled text" else least) < (np.array(values) <= 0.1).sum() <= most, name


def test_a_paired_shift_has_scipys_interval_and_p_counts_the_flips():
    trials, rng = simulated(random.Random(6), shift=0.5, paired=True), np.random.default_rng(0)
    assert [sum(trial.kind for trial in trials[start : start + 2]) for start in range(0, 20, 2)] == [1] * 10
    shift = log_prob_effect(trials, 0.1, rng, paired=True).shift
    cities, animals = ([t.log_probs[0][shift.token] for t in trials if t.kind == kind] for kind in (1, 0))
    expected = stats.ttest_rel(cities, animals).confidence_interval(1 - 0.05 / shift.tokens)
    assert (shift.lo, shift.hi) == pytest.approx(tuple(expected))
    kinds = np.array([trial.kind == 1 for trial in trials])
    assert log_prob_p(kinds[:, None] * 1.0, kinds, rng, paired=True) == pytest.approx(2 / 2**10, rel=0.4)
