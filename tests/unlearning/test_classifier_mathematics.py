import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from truing.core import stats
from truing.unlearning.classifiers import scores
from truing.unlearning.methods.salun import salient
from truing.unlearning.methods.ugradsl import adaptive_rates, label_privacy, smoothed_loss

LOGITS = torch.randn(6, 10, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
TARGETS = torch.arange(6)


@given(st.floats(0, 1))
def test_a_positive_rate_is_pytorchs_label_smoothing(rate):
    expected = functional.cross_entropy(LOGITS, TARGETS, label_smoothing=rate, reduction="none")
    assert torch.allclose(smoothed_loss(LOGITS, TARGETS, rate), expected)


@given(st.floats(-3, 0))
def test_the_gradient_is_the_prediction_less_the_smoothed_label(rate):
    logits = LOGITS.clone().requires_grad_()
    smoothed_loss(logits, TARGETS, rate).sum().backward()
    label = (1 - rate) * functional.one_hot(TARGETS, 10).double() + rate / 10
    assert torch.allclose(logits.grad, LOGITS.softmax(1) - label)


@pytest.mark.parametrize("rate", [0.0, -0.4, -1.0])
def test_only_smoothing_has_a_gradient_on_a_memorised_row(rate):
    logits = (100 * functional.one_hot(TARGETS[:1], 10).double()).requires_grad_()
    smoothed_loss(logits, TARGETS[:1], rate).backward()
    assert float(logits.grad.norm()) == pytest.approx(-rate * math.sqrt(0.9))


def test_the_adaptive_rate_counts_the_retain_rows_nearby():
    forget = torch.tensor([[2.0, 0.0], [0.0, -1.0]], requires_grad=True)
    retain = torch.tensor([[1.0, 0.0], [1.0, 0.1], [0.0, 1.0], [-1.0, 0.0]])
    rates = torch.stack([adaptive_rates(forget, retain, radius) for radius in (0, 0.1, 0.51, 1.01)])
    assert rates.tolist() == [[0, 0], [-0.5, 0], [-0.75, -0.5], [-1, -1]]
    assert not rates.requires_grad
    assert float(adaptive_rates(LOGITS[:5], torch.cat([LOGITS, -LOGITS])[2:] + 1, None).mean()) == pytest.approx(-0.1)


def test_the_label_privacy_figure_is_the_log_odds_at_the_minimum_of_the_loss():
    epsilon = label_privacy(10, -1, 0.9, 0.1)
    logits = (epsilon * functional.one_hot(TARGETS[:1], 10).double()).requires_grad_()
    (0.9 * smoothed_loss(logits, TARGETS[:1], 0) - 0.1 * smoothed_loss(logits, TARGETS[:1], -1)).backward()
    assert float(logits.grad.norm()) == pytest.approx(0, abs=1e-12)
    assert label_privacy(10, 1 - 0.6 / 0.4, 0.6, 0.4) == pytest.approx(0, abs=1e-12)
    assert [label_privacy(10, *case) for case in ((0, 0.9, 0.1), (-1, 0.5, 0.5), (-1, 1, 0))] == [None] * 3


def test_saliency_ranks_weights_across_tensors():
    gradients = {"a": torch.tensor([-5.0, 4.0, 3.0]), "b": torch.tensor([[0.0, 1.0, -2.0]])}
    assert {name: mask.tolist() for name, mask in salient(gradients, 0.5).items()} == {
        "a": [True] * 3,
        "b": [[False] * 3],
    }
    assert all(mask.all() for mask in salient(gradients, 1).values())


def test_unseen_rows_are_weighted_to_the_forget_rows_classes():
    forget, unseen = np.array([0, 0, 0, 1]), np.array([0, 1, 1, 2])
    assert scores.class_weights(forget, unseen).tolist() == [3, 0.5, 0.5, 0]
    assert scores.expected_accuracy(forget, unseen, np.array([1, 1, 0, 0]), ()) == 0.875
    assert scores.expected_accuracy(forget, unseen, np.array([1, 1, 0, 0]), {1}) == 0.75


def test_like_rows_break_the_allowance_about_once_in_a_hundred():
    draws = np.random.default_rng(0).normal(size=(2000, 120))
    aucs = (draws[:, :40, None] > draws[:, None, 40:]).mean((1, 2))
    assert stats.auc(draws[0, :40], draws[0, 40:]) == pytest.approx(aucs[0])
    assert 0.003 < np.mean(abs(aucs - 0.5) > scores.auc_allowance(40, 80)) < 0.02
