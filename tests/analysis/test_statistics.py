import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from kvsplice.stats.bootstrap import mean
from kvsplice.stats.fallback import Fallback, Flips, flips, letter_fallback
from kvsplice.stats.rates import exact_bounds, rate
from kvsplice.stats.ratios import correlation, share

from benchmarks.coverage import LOADINGS, coverage


def alone(values):
    return np.arange(len(values))


@pytest.mark.parametrize(
    ("ones", "zeros", "expected", "within"),
    [(106, 13, (0.891, 0.832, 0.941), 0.0005), (75, 325, (0.1875, 0.150, 0.228), 0.004)],
)
def test_the_published_intervals_are_reproduced(ones, zeros, expected, within):
    values = np.array([1.0] * ones + [0.0] * zeros)
    found = rate(values, alone(values))
    assert (found.value, found.lo, found.hi) == pytest.approx(expected, abs=within)
    assert found.count == ones


def test_exact_bounds():
    assert exact_bounds(0, 119) == pytest.approx((0, 0.031), abs=0.0005)
    assert exact_bounds(0, 36)[1] < 0.1 < exact_bounds(0, 35)[1]
    for count in (0, 1, 17, 40):
        assert exact_bounds(count, 40) == pytest.approx(tuple(scipy.stats.binomtest(count, 40).proportion_ci()))


def test_a_share_is_a_ratio_of_means_resampled_together():
    generator = np.random.default_rng(1)
    whole = generator.normal(8, 3, 90)
    part = 0.6 * whole + generator.normal(0, 0.5, 90)
    theirs = scipy.stats.bootstrap(
        (part, whole), lambda a, b, axis: a.mean(axis) / b.mean(axis), paired=True, method="percentile", rng=generator
    ).confidence_interval
    ours = share(part, whole, alone(part))
    assert (ours.value, ours.lo, ours.hi) == pytest.approx((part.mean() / whole.mean(), *theirs), abs=0.001)


def test_a_share_of_nothing_is_undefined():
    whole = np.tile([1.0, -0.9], 20)
    assert share(whole, whole, alone(whole)).value is None


def test_identical_triads_widen_the_interval_by_the_root_of_three():
    values = np.repeat(np.random.default_rng(2).normal(size=60), 3)
    found = mean(values, alone(values) // 3)
    assert (found.triad_hi - found.triad_lo) / (found.hi - found.lo) == pytest.approx(3**0.5, rel=0.05)


def test_correlation():
    x, noise = np.random.default_rng(3).normal(size=(2, 50))
    assert correlation(x, noise - x, alone(x)).value == pytest.approx(scipy.stats.pearsonr(x, noise - x).statistic)
    assert correlation(x, np.full(50, 0.1), alone(x)).value is None


def test_letter_fallback_reads_each_order_as_a_letter():
    log_odds = np.array([[1, -1], [-1, 1], [-2, 3], [1, 1], [-1, -1], [2, 2], [0, 1]], dtype=float)
    assert letter_fallback(log_odds) == Fallback(both_a=1, both_b=2, consistent=3, tied=1)


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(st.floats(-50, 50), min_size=2, max_size=12), st.floats(-10, 10))
def test_intervals_move_with_the_data_and_ignore_missing_items(values, shift):
    values = np.array(values)
    found, padded = mean(values, alone(values)), np.append(values + shift, np.nan)
    moved = mean(padded, alone(padded))
    assert values.min() - 1e-9 <= found.lo <= found.hi <= values.max() + 1e-9
    assert (moved.n, moved.lo, moved.hi) == pytest.approx((found.n, found.lo + shift, found.hi + shift), abs=1e-9)


@pytest.mark.parametrize("effect", LOADINGS)
def test_intervals_by_cluster_cover_even_at_ten_clusters(effect):
    found = coverage(30, effect, runs=400)
    assert min(found.by_cluster, found.exact_by_cluster) >= 0.93
    assert (found.by_item < 0.8) == (effect == "adds")


def test_the_cluster_interval_of_equal_clusters_is_students():
    values = np.random.default_rng(4).normal(size=30)
    found, theirs = mean(values, alone(values) // 3), scipy.stats.ttest_1samp(values.reshape(10, 3).mean(axis=1), 0)
    assert (found.triad_lo, found.triad_hi) == pytest.approx(tuple(theirs.confidence_interval()))


def test_exact_bounds_widen_only_where_items_are_clustered():
    outcomes = np.repeat([1.0, 0.0], [12, 48])
    apart, together = rate(outcomes, alone(outcomes)), rate(outcomes, alone(outcomes) // 3)
    assert (apart.triad_exact_lo, apart.triad_exact_hi) == pytest.approx(exact_bounds(12, 60))
    assert together.triad_exact_hi > exact_bounds(4, 20)[1]
    assert rate(np.zeros(300), np.arange(300) // 60).triad_exact_hi > 0.2


def test_flips_need_every_order():
    cell = np.array([[1, 1], [1, 1], [-1, -1], [1, -1], [1, 0], [np.nan, 1]])
    baseline = np.array([[-1, -1], [-1, 1], [1, 1], [-1, -1], [-1, -1], [-1, -1]], dtype=float)
    assert flips(cell, baseline) == Flips(n=5, to_first=1, to_second=1, one_letter=2)
    assert flips(cell[:, :1], baseline[:, :1]) == Flips(n=5, to_first=4, to_second=1, one_letter=None)
