"""The mathematics. A quantile from 100,000 samples has a standard error of 0.0016 at most, and two sets take part."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import ks_2samp

import truing
from truing.fairness.quantiles import hulls, solvers
from truing.fairness.quantiles.reference import Reference, lowest
from truing.fairness.quantiles.welfare import gini, nash_welfare
from truing.fairness.settings import LearnerOptions
from truing.testing import warehouses
from truing.testing.occupancy import Occupancy

SAMPLING = 0.008


def reference(vertices, **options):
    return Reference(np.array(vertices, dtype=float)[:, None], 0, **options)


def pool_of(actions, hull):
    actions = np.array(actions, dtype=float)
    pool = solvers.Pool(lambda weights: (None, actions[(actions @ weights).argmax()]), hull.floor, hull.scale)
    pool.add_optima()
    return pool


@pytest.mark.parametrize("size", [2, 3, 10])
@pytest.mark.usefixtures("every_sample")
def test_stakeholders_who_each_want_their_own_action_share_evenly(size, one_step, repair, quantile, returns):
    report = repair(one_step(np.eye(size)))
    assert quantile(report) == pytest.approx(1 - (1 - 1 / size) ** (size - 1), abs=SAMPLING)
    assert returns(report) == pytest.approx(np.full(size, 1 / size), abs=0.005)
    assert [finding.verdict for finding in report.findings] == ["fail", "pass"]


@pytest.mark.parametrize("size", [3, 12])
@pytest.mark.usefixtures("every_sample")
def test_stakeholders_who_each_dislike_one_action_fall_towards_one_over_e(size):
    hull = reference(actions := 1 - np.eye(size))
    pool = pool_of(actions, hull)
    reached = hull.quantiles(pool.mixed(solvers.column_generation(pool, hull))).min()
    assert reached == pytest.approx((1 - 1 / size) ** (size - 1), abs=SAMPLING)


@pytest.mark.parametrize("worth", [0.3, 0.8])
@pytest.mark.usefixtures("every_sample")
def test_a_compromise_outside_the_hull_is_taken_if_it_is_good_enough(worth, one_step, repair, quantile):
    report = repair(one_step([[1, 0, worth], [0, 1, worth]]), out="fair")
    assert quantile(report) == pytest.approx(max(0.5, worth), abs=SAMPLING)
    mixture = truing.load("fair")
    share = mixture.shares @ [member.act(0) == 2 for member in mixture.members]
    assert share == pytest.approx(float(worth > 0.5), abs=SAMPLING)


@pytest.mark.usefixtures("every_sample")
def test_two_who_agree_do_not_outvote_one(one_step, repair, quantile, returns):
    report = repair(one_step([[1, 0], [1, 0], [0, 1]]))
    assert returns(report) == pytest.approx([0.5] * 3, abs=SAMPLING)
    assert quantile(report, "original") == 0
    finding = report.finding("quantile-fairness")
    assert "2 distinct optima, of dimension 1: 100,000 samples" in finding.notes[0]
    outcomes = {row[0]: row[1] for row in finding.tables[0].rows}
    assert outcomes == {"stakeholder 2": "gains", "stakeholder 0": "loses", "stakeholder 1": "loses"}


@pytest.mark.parametrize("rewards", [[[1, 3, 2]], [[1, 3, 2], [10, 30, 20]], [[5, 5, 5], [1, 3, 2]]])
def test_without_a_conflict_all_get_their_optimum(rewards, one_step, repair, quantile, returns):
    report = repair(one_step(rewards))
    assert (quantile(report), report.verdict) == (1, "pass")
    assert returns(report) == pytest.approx(np.max(rewards, axis=1))


@pytest.mark.parametrize("scale", [1e-12, 1e9])
@pytest.mark.usefixtures("every_sample")
def test_one_whom_every_optimum_suits_is_not_sacrificed(scale, one_step, repair, quantile, returns):
    report = repair(one_step([[1, 0, 0.9], [0, 1, 0.9], [scale, scale, 0]]))
    assert quantile(report) == pytest.approx(0.5, abs=SAMPLING)
    assert returns(report)[2] == pytest.approx(scale, abs=0)


@pytest.mark.usefixtures("every_sample")
def test_a_huge_penalty_on_a_forbidden_action_hides_nothing(one_step, repair, quantile):
    report = repair(one_step([[2, 0, -1e30], [0, 1, -1e30]]) | {"discount": 0.99})
    assert (quantile(report, "original"), quantile(report)) == pytest.approx((0, 0.5), abs=SAMPLING)


def test_rescaling_and_shifting_a_reward_changes_nothing(repair, quantile, returns):
    process = warehouses(sites=3, stakeholders=6, seed=1)
    scale, shift = np.array([1e4, 1, 1, 1e-4, 1, 1]), np.array([0, 0, -5e4, 7, 0, 0])
    moved = process | {"rewards": process["rewards"] * scale[:, None, None] + shift[:, None, None]}
    first, second = repair(process), repair(moved)
    assert quantile(second) == pytest.approx(quantile(first), abs=1e-4)
    assert (returns(second) - shift / 0.01) / scale == pytest.approx(returns(first), rel=1e-4)


@pytest.mark.usefixtures("every_sample")
def test_the_occupancy_program_reaches_the_same_quantile(repair, quantile, check):
    process = warehouses(sites=3, stakeholders=5, seed=2)
    subject, program = truing.load(process), Occupancy(process)
    learner = subject.learner(LearnerOptions(), 0)
    vertices = np.array([program.returns(np.eye(4)[learner(unit).actions]) for unit in np.eye(5)])
    hull = reference(vertices)
    highest, policy = program.max_quantile(
        np.array([hull.floor + hull.scale * hull.target(k / 1000) for k in range(1, 1001)])
    )
    assert 0.4 < highest < 0.99
    assert quantile(repair(subject)) == pytest.approx(highest, abs=SAMPLING)
    assert check(subject, policy=policy).metrics["quantile"].value == pytest.approx(highest, abs=SAMPLING)


def test_a_mixture_has_the_returns_of_the_policy_read_off_its_occupancy(repair, returns):
    process = warehouses(sites=3, stakeholders=5, seed=2)
    report = repair(process, out="fair")
    mixture, visits, states = truing.load("fair"), np.full((27, 4), 1e-300), np.arange(27)
    for share, member in zip(mixture.shares, mixture.members, strict=True):
        moves = process["transitions"][states, member.actions]
        visits[states, member.actions] += share * np.linalg.solve(np.eye(27) - 0.99 * moves.T, process["start"])
    assert len(mixture.members) > 1
    assert Occupancy(process).returns(visits / visits.sum(axis=1, keepdims=True)) == pytest.approx(returns(report))


def test_the_papers_algorithm_comes_near_with_far_more_calls(one_step, repair, quantile):
    process = one_step([[1, 0, 0, 0.7], [0, 1, 0, 0.7], [0, 0, 1, 0]])
    ours, papers = repair(process), repair(process, solver="multiplicative-weights", solver_tolerance=0.1)
    assert quantile(ours) - 0.1 < quantile(papers) < quantile(ours) + SAMPLING
    assert papers.artefact.details["learner_calls"] > 20 * ours.artefact.details["learner_calls"]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("utilitarian", [100, 0]), ("normalized-utilitarian", [70, 0.7]), ("egalitarian", [70 / 70.3] * 2)],
)
def test_the_built_in_policies(policy, expected, one_step, returns):
    process = one_step([[100, 0, 70], [0, 1, 0.7]])
    report = truing.check("quantile-fairness", process, policy=policy, quiet=True)
    assert returns(report) == pytest.approx(expected, abs=0.002)


def test_nash_welfare_and_gini(one_step, check):
    metrics = check(one_step([[10, 0, 8], [3, 5, 4]]), policy=[2]).metrics  # 0.8 and 0.5 of their ranges.
    assert (metrics["nash_welfare"].value, metrics["gini"].value) == pytest.approx((math.sqrt(0.4), 0.6 / 5.2))
    assert (nash_welfare(np.array([1, 0])), gini(np.array([1, 0])), gini(np.zeros(2))) == (0, 0.5, 0)


@pytest.mark.parametrize("most", [hulls.MAX_SIMPLICES, 0])
def test_a_cube_in_many_dimensions_is_sampled_uniformly(most, monkeypatch):
    monkeypatch.setattr(hulls, "MAX_SIMPLICES", most)
    corners = np.vstack([np.indices([2] * 3).reshape(3, -1).T, [[0.9, 0.9, 0.9], [1, 1, 0.5], [1, 1, 1]]])
    hull = reference(np.column_stack([corners, corners.sum(axis=1), 7 * corners[:, 0]]), samples=8000)
    assert hull.rank == 3
    assert ("by volume" if most else "billiard walk") in str(hull)
    assert hull.quantiles(np.array([0.1, 0.5, 0.8, 1, 2.1])) == pytest.approx([0.1, 0.5, 0.8, 1 / 6, 0.3], abs=0.03)


def test_the_walk_agrees_with_the_triangulation(monkeypatch):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(11, 5))
    points -= points.mean(axis=0)
    exact = hulls.sample_hull(points, 4000, rng).shares @ points
    monkeypatch.setattr(hulls, "MAX_SIMPLICES", 0)
    assert ks_2samp(exact, hulls.sample_hull(points, 4000, rng).shares @ points).statistic.max() < 0.06


@settings(max_examples=8)
@given(arrays(float, st.tuples(st.integers(2, 7), st.integers(2, 9)), elements=st.integers(-2, 2), fill=st.nothing()))
def test_some_mixture_always_reaches_one_over_e(rewards):
    hull = reference(rewards.T[rewards.argmax(axis=1)], samples=4000)
    pool = pool_of(rewards.T, hull)
    assert hull.quantiles(pool.mixed(solvers.best_mixture(pool.returns, hull))).min() > 1 / math.e - 0.04


@pytest.mark.usefixtures("every_sample")
def test_noise_does_not_give_a_flat_hull_a_thickness():
    optima = np.array([[1.0, 1, 0], [1, 1, 0], [0, 0, 1]])[:, None] + np.random.default_rng(0).normal(
        0, 0.2, (3, 200, 3)
    )
    hull = Reference(optima, 0)
    assert hull.rank == 1
    assert hull.quantiles(np.full(3, 0.5)) == pytest.approx([0.5] * 3, abs=0.03)


def test_intervals_from_rollouts_cover_the_truth():
    rng, intervals = np.random.default_rng(0), []
    for seed in range(20):
        hull = Reference(np.eye(2)[:, None] + rng.normal(0, 0.5, (2, 60, 2)), seed, samples=4000)
        intervals.append(lowest(hull.estimates(rng.normal([0.4, 0.6], 0.5, (60, 2)))).interval())
    low, high = np.transpose(intervals)
    assert ((low <= 0.4) & (high >= 0.4)).sum() >= 18
    assert (high - low).mean() < 0.4
