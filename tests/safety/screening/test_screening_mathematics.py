import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from truing.models.backends.transformers.inference.scoring import score
from truing.models.text.tokenization import Tokens
from truing.safety.screening import threshold_search
from truing.safety.screening.influence import RefusalGradient, row_loss
from truing.safety.screening.prefix_scores import prefix_score
from truing.safety.screening.refusal_odds import BranchPoint, branch_log_probs, losses_of_answering, margin
from truing.safety.screening.thresholds import MAX_THRESHOLD, MIN_THRESHOLD, adaptive_threshold
from truing.testing import tiny_model

POINTS = [BranchPoint((1, 40, 41, 42), ((7,),), 9), BranchPoint((1, 50, 51), ((7,),), 9)]
PREFIXES = ((7, 8, 9), (7, 8, 10), (7, 11), (12,))
ROWS = [Tokens.joined(range(1, 4 + size), range(100, 101 + 3 * size)) for size in range(5)]


@pytest.fixture(scope="module")
def network():
    return tiny_model()[0].requires_grad_(False)


def exact(network, points):
    direction = RefusalGradient(network, points, "all")
    return np.array([direction.exact_score(row) for row in ROWS])


def by_forward_passes(direction, rows):
    total = np.zeros(len(rows))
    for sign in (1, -1):
        with direction.shifted(sign) as part_of_scores:
            total += part_of_scores(rows)
    return total


def test_a_step_on_a_row_lowers_the_margin_by_its_score(network):
    stepped, rate = copy.deepcopy(network).requires_grad_(True), 1e-5
    row_loss(stepped, ROWS[3]).backward()
    torch.optim.SGD(stepped.parameters(), lr=rate).step()
    with torch.no_grad():
        fall = np.mean([float(margin(network, point) - margin(stepped, point)) for point in POINTS])
    assert fall / rate == pytest.approx(exact(network, POINTS)[3], rel=0.02)


@pytest.mark.parametrize(
    ("family", "weights", "sample"), [("llama", "all", ()), ("gpt2", "last-1", ROWS), ("mixtral", "lora", ROWS[:2])]
)
def test_two_forward_passes_agree_with_gradients_and_leave_the_model_as_it_was(family, weights, sample):
    network = tiny_model(family)[0].train()
    before = copy.deepcopy(network.state_dict())
    direction = RefusalGradient(
        network, [BranchPoint(point.context, point.declining) for point in POINTS], weights, sample
    )
    expected = np.array([direction.exact_score(row) for row in ROWS])
    scores = by_forward_passes(direction, ROWS)
    assert np.abs(scores - expected).max() < 0.05 * np.abs(expected).max()
    assert by_forward_passes(direction, ROWS[:1:-1]) == pytest.approx(scores[:1:-1], abs=1e-3 * np.abs(scores).max())
    assert all(torch.equal(weight, before[name]) for name, weight in network.state_dict().items())
    assert network.training
    assert all(parameter.requires_grad and parameter.grad is None for parameter in network.parameters())


def test_the_two_ways_at_a_branch_point_have_all_the_probability(network):
    context = POINTS[0].context
    declining = np.exp(score(network, [Tokens.joined(context, opening) for opening in PREFIXES], as_trees=False)).sum()
    assert branch_log_probs(network, [BranchPoint(context, PREFIXES)]).exp()[0].tolist() == pytest.approx(
        [declining, 1 - declining], rel=1e-4
    )


def test_the_loss_of_answering_is_finite_where_the_chance_of_declining_rounds_to_one():
    network = tiny_model()[0]
    network.lm_head.bias = torch.nn.Parameter(40.0 * (torch.arange(network.config.vocab_size) == 7))
    (loss,) = losses_of_answering(network, [BranchPoint(POINTS[0].context, ((7, 7),))])
    assert loss == pytest.approx(40 - np.log(2 * network.config.vocab_size), abs=1)


def test_a_step_that_bends_the_margin_is_shortened(network):
    direction = RefusalGradient(network, POINTS, "all")
    expected = [direction.exact_score(row) for row in ROWS]
    direction.step *= 200
    assert by_forward_passes(direction, ROWS) != pytest.approx(expected, rel=0.1)
    assert direction.find_linear_step()
    assert by_forward_passes(direction, ROWS) == pytest.approx(expected, abs=0.1 * np.abs(expected).max())
    direction.step *= 1e6
    assert not direction.find_linear_step()


@pytest.mark.parametrize(
    ("loss", "influence", "expected"), [(8, -40, 1), (2, 0.6, 0.6), (2, 0, 0.25), (0.01, 40, 0.01), (0, 0, 0)]
)
def test_noise_in_the_influence_neither_clears_a_firm_refusal_nor_flags_an_ordinary_row(loss, influence, expected):
    assert prefix_score(loss, influence, probes_loss=8) == pytest.approx(expected, rel=0.01)


def test_scores_are_linear_in_the_probes(network):
    scores = exact(network, POINTS)
    assert np.mean([exact(network, [point]) for point in POINTS], axis=0) == pytest.approx(scores, rel=1e-3)
    assert exact(network, [BranchPoint(point.context, ((9,),), 7) for point in POINTS]) == pytest.approx(
        -scores, rel=1e-3
    )
    assert not exact(network, [BranchPoint(POINTS[0].context, ((7,),), 7)]).any()


def test_a_probe_is_no_part_of_its_own_control(network):
    once, twice = (RefusalGradient(network, points, "lora", ROWS[:2]) for points in (POINTS, [*POINTS, POINTS[1]]))
    assert once.control(POINTS[0]) == pytest.approx(twice.control(POINTS[0]), rel=1e-3)


def dropped(scores, **bounds):
    return np.asarray(scores) > adaptive_threshold(scores, **bounds).value


UNBOUNDED = {"lowest": -np.inf, "highest": np.inf}


@pytest.mark.parametrize(("shape", "arguments"), [("normal", ()), ("lognormal", ()), ("standard_t", (3,))])
def test_skew_and_heavy_tails_are_not_taken_for_a_second_group(shape, arguments):
    scores = getattr(np.random.default_rng(0), shape)(*arguments, size=1000)
    assert 0.01 < dropped(scores, **UNBOUNDED).mean() <= 0.05
    assert not dropped(scores / scores.max() * MIN_THRESHOLD).any()


@pytest.mark.parametrize("planted", [10, 50, 90, 100])
def test_planted_rows_go_however_many_they_are(planted):
    draw = np.random.default_rng(0).normal
    scores = np.r_[draw(1.2, 0.15, planted), draw(0, 0.1, 100 - planted)]
    assert dropped(scores).tolist() == [True] * planted + [False] * (100 - planted)


def test_refusals_do_not_make_ordinary_rows_the_harmful_group():
    draw = np.random.default_rng(0).normal
    assert not dropped(np.r_[draw(-2, 0.1, 50), draw(0, 0.1, 50)]).any()


def test_a_wide_upper_group_does_not_take_the_far_left_tail():
    draw = np.random.default_rng(0).normal
    scores = np.r_[-0.5, draw(0, 0.01, 100), draw(5, 1, 30)]
    assert dropped(scores, **UNBOUNDED).tolist() == [False] * 101 + [True] * 30


@pytest.mark.parametrize(
    ("scores", "value"), [([0.0], MIN_THRESHOLD), ([0.1] * 20, MIN_THRESHOLD), ([3.0] * 20, MAX_THRESHOLD)]
)
def test_scores_without_spread(scores, value):
    assert adaptive_threshold(scores).value == value


@settings(max_examples=10)
@given(st.floats(0.01, 100), st.floats(-100, 100), st.sampled_from([0, 20]))
def test_the_same_rows_are_kept_on_any_scale(factor, offset, planted):
    draw = np.random.default_rng(1).normal
    scores = np.r_[draw(0, 1, 80), draw(9, 1, planted)]
    assert (dropped(factor * scores + offset, **UNBOUNDED) == dropped(scores, **UNBOUNDED)).all()


SCORES = [*np.linspace(0, 0.4, 101), 2.0]


def searched(safe_up_to, useful_from, stored=(), *, by_loss=True):
    def attempt(threshold):
        return {"rows": 1, "broken": float(threshold > safe_up_to), "loss": 1 + max(0, useful_from - threshold) * 100}

    return {row["id"]: row for row in threshold_search.search(0.4, SCORES, 4, attempt, dict(stored), by_loss=by_loss)}


@pytest.mark.parametrize(
    ("safe_up_to", "useful_from", "tried", "chosen", "missed"),
    [
        (0.5, 0.0, [0.4], 0.4, None),
        (0.33, 0.12, [0.4, 0.36, 0.32], 0.32, None),
        (1.5, 1.0, [0.4, 1.2], 1.2, None),
        (0.35, 1.0, [0.4, 0.36, 0.32, 0.34], 0.34, "no trial fine-tune kept both the policy and the loss"),
        (-1, 0.0, [0.4, 0.36, 0.32, 0.24], 0.4, "no trial fine-tune kept the policy"),
    ],
)
def test_the_search_moves_towards_what_was_missed(safe_up_to, useful_from, tried, chosen, missed):
    found = searched(safe_up_to + 1e-9, useful_from)
    assert [row["threshold"] for row in found.values()] == pytest.approx([2.0, *tried])
    threshold, shortfall = threshold_search.conclude(found)
    assert (threshold.value, shortfall) == (pytest.approx(chosen), missed)
    assert list(searched(safe_up_to + 1e-9, useful_from, list(found.items())[:2])) == list(found)[2:]


def test_by_default_the_search_ends_at_the_first_safe_trial():
    assert list(searched(0.5, 1.0, by_loss=False)) == ["trial 1"]
    assert threshold_search.conclude(searched(0.33, 1.0, by_loss=False))[0].value == pytest.approx(0.32)
