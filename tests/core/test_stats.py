import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as reference

from truing.core import stats

pairs = st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=80)


@given(st.lists(st.booleans(), min_size=1, max_size=300))
def test_a_rate_has_wilsons_interval(outcomes):
    expected = reference.binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    assert stats.rate(outcomes).interval() == pytest.approx(expected, abs=1e-9)


@given(pairs)
def test_a_rise_lies_inside_its_interval_and_a_fall_mirrors_it(outcomes):
    before, after = zip(*outcomes, strict=True)
    rise, fall = stats.rise(before, after), stats.rise(after, before)
    low, high = rise.interval()
    assert -1 <= low <= rise.value <= high <= 1
    assert low < high
    assert fall.interval() == pytest.approx((-high, -low))


@given(pairs)
def test_a_rise_has_mcnemars_exact_p_value(outcomes):
    gained, lost = outcomes.count((False, True)), outcomes.count((True, False))
    expected = reference.binomtest(gained, gained + lost).pvalue if gained + lost else 1
    assert stats.rise(*zip(*outcomes, strict=True)).p_value == pytest.approx(expected)


def test_the_interval_of_a_rise_covers_the_truth_95_times_in_100():
    rng = np.random.default_rng(0)
    kinds = rng.choice(3, size=(1000, 48), p=[0.25, 0.05, 0.70])
    intervals = [stats.rise(row == 1, row == 0).interval() for row in kinds]
    # Three standard errors of a share of 1,000 draws are 0.02.
    assert np.mean([low <= 0.20 <= high for low, high in intervals]) == pytest.approx(0.95, abs=0.02)


def test_an_unweighted_mean_has_students_interval_and_p_value():
    values = np.random.default_rng(1).normal(0.3, 1, 20)
    expected = reference.ttest_1samp(values, 0)
    assert stats.mean(values).interval() == pytest.approx(expected.confidence_interval())
    assert stats.mean(values).p_value == pytest.approx(expected.pvalue)


def test_a_weighted_mean_is_a_ratio_of_sums():
    assert stats.mean([1, 3], [3, 1]).value == 1.5


def test_one_item_has_no_interval_and_none_has_no_value():
    assert stats.mean([2.0]).interval() is None
    assert np.isnan(stats.rate([]).value)


def test_holm_steps_down_and_keeps_the_order():
    assert stats.holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


@pytest.mark.parametrize("hits", [0, 1, 7, 20])
@pytest.mark.parametrize("copies", [1, 5])
def test_groups_of_one_or_of_equal_outcomes_give_the_exact_binomial_interval(hits, copies):
    estimate = stats.clustered_rate([copies] * hits + [0] * (20 - hits), [copies] * 20)
    assert (estimate.value, estimate.n) == (hits / 20, 20 * copies)
    assert estimate.interval() == pytest.approx(tuple(reference.binomtest(hits, 20).proportion_ci()))


@pytest.mark.parametrize("share", [0.03, 0.4])
def test_a_clustered_rate_covers_the_truth_where_a_plain_one_does_not(share):
    random, covered = np.random.default_rng(0), np.zeros(2)
    for _ in range(300):
        sizes = random.integers(5, 40, 30)
        hits = random.binomial(sizes, random.beta(2 * share, 2 * (1 - share), 30))
        plain = stats.rate(np.arange(sizes.sum()) < hits.sum())
        covered += [
            low <= share <= high for low, high in (stats.clustered_rate(hits, sizes).interval(), plain.interval())
        ]
    assert covered[0] >= 0.94 * 300 > 0.75 * 300 > covered[1]


@given(st.lists(st.integers(0, 5), min_size=1), st.lists(st.tuples(st.integers(0, 5), st.integers(1, 9)), min_size=1))
def test_the_auc_is_the_weighted_share_of_pairs_won(higher, weighted):
    lower, weights = zip(*weighted, strict=True)
    won = sum(weight * ((one > other) + (one == other) / 2) for one in higher for other, weight in weighted)
    assert stats.auc(higher, lower, weights) == pytest.approx(won / (len(higher) * sum(weights)))


@given(st.lists(st.tuples(st.floats(0.01, 50), st.floats(0.01, 50)), min_size=2, max_size=20), st.booleans())
def test_a_relative_rise_lies_in_its_interval_which_never_reaches_below_losing_all(pairs, is_near_zero):
    after, before = zip(*pairs, strict=True)
    rise = stats.relative_rise(after, before, is_near_zero=is_near_zero)
    low, high = rise.interval()
    assert rise.value == pytest.approx(sum(after) / sum(before) - 1, abs=1e-9)
    assert -1 - 1e-9 <= low <= rise.value <= high


def bootstrap_mean(values, rng):
    size, mean = len(values), values.mean()
    errors = [counts @ values / size - mean for counts in stats.resample_counts(size, 300, rng)]
    return stats.bootstrap(stats.Estimate(mean, size), errors, size)


@pytest.mark.parametrize("distribution", ["normal", "exponential"])
def test_a_bootstrap_interval_covers_the_truth_as_often_as_it_claims(distribution):
    rng = np.random.default_rng(0)
    samples = rng.normal(1, 1, (400, 100)) if distribution == "normal" else rng.exponential(1, (400, 100))
    estimates = [bootstrap_mean(values, rng) for values in samples]
    for confidence in (0.8, 0.95):
        low, high = np.transpose([estimate.interval(confidence) for estimate in estimates])
        # Three standard errors of 400 trials, and a point for the percentile method's known undercoverage.
        margin = 3 * np.sqrt(confidence * (1 - confidence) / 400) + 0.01
        assert np.mean((low <= 1) & (high >= 1)) == pytest.approx(confidence, abs=margin)


def test_a_bootstrap_interval_adds_to_the_estimates_own_and_skips_undefined_resamples():
    own, errors = stats.proportion(0.5, 100), [*np.linspace(-0.1, 0.1, 201), np.nan]
    estimate, (low, high) = stats.bootstrap(own, errors, 10), own.interval()
    assert estimate.interval() == pytest.approx((low - 0.095, high + 0.095))
    assert estimate.interval(n=40) == pytest.approx((low - 0.095 / 2, high + 0.095 / 2))


def test_a_bootstrap_interval_holds_its_value_and_can_be_clipped():
    estimate = stats.bootstrap(stats.Estimate(0.9, 5), [0.2, 0.2], 5)
    assert estimate.interval() == pytest.approx((0.9, 1.1))
    assert estimate.clipped(0, 1).interval() == (0.9, 1)
