import numpy as np
import pytest
import torch
from torch import nn

import truing


def rows(sizes):
    """Each row is its class as a one-hot vector, with a number of its own."""
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return np.column_stack([np.eye(len(sizes))[labels], np.arange(len(labels))]).astype(np.float32), labels


def knowing(*strengths):
    network = nn.Linear(len(strengths) + 1, len(strengths), bias=False).requires_grad_(False)
    network.weight.copy_(torch.eye(*network.weight.shape) * 2 * torch.tensor(strengths)[:, None])
    return network


def audited(shipped, sizes, original=None):
    original = original or knowing(*[1.0] * len(sizes))
    return truing.audit(shipped, original=original, labelled=rows(sizes), out="out", quiet=True)


def test_a_class_that_is_lost_fails_though_the_overall_error_does_not():
    report = audited(knowing(1.0, 1, -1), (240, 240, 16))
    drift, utility = (report.finding(check, "shipped") for check in ("drift", "utility"))
    assert (drift.verdict, drift.metrics["error_rise"].verdict) == ("fail", "inconclusive")
    assert 'class "2" went from 0 to 16 of 16' in drift.summary
    assert drift.metrics["flip_rate"].value == pytest.approx(16 / 496) == utility.metrics["accuracy_drop"].value
    assert utility.metrics["accuracy"].control == pytest.approx(240 / 496)
    assert report.finding("utility").metrics["cross_entropy"].value == pytest.approx(np.log(1 + 2 / np.e**2))


@pytest.mark.parametrize(("last", "verdict"), [(2.0, "pass"), (-1.0, "fail")])
def test_a_rare_class_does_not_keep_a_sound_model_from_passing_nor_hide_its_loss(last, verdict):
    assert audited(knowing(1.0, 1, last), (40, 40, 12)).verdict == verdict


def test_a_model_that_only_names_the_commonest_class_cannot_pass():
    report = audited(knowing(2.0, 0), (200, 20), original=knowing(1.0, 0))
    assert (report.verdict, report.finding("drift", "shipped").verdict) == ("fail", "inconclusive")
    assert "guessing" in report.finding("drift", "shipped").summary


def test_logits_that_are_not_finite_are_unscored():
    drift = audited(knowing(1.0, float("nan")), (20, 20)).finding("drift", "shipped")
    assert (drift.verdict, drift.unscored) == ("inconclusive", 40)


@pytest.mark.parametrize(("size", "lost", "verdict"), [(88, 16, "fail"), (50, 9, "fail"), (88, 1, "pass")])
def test_losing_18_points_on_few_rows_fails_and_one_flip_passes(size, lost, verdict):
    inputs, labels = torch.eye(size), torch.arange(size) % 2
    original, shipped = (nn.Linear(size, 2, bias=False).requires_grad_(False) for _ in range(2))
    original.weight.copy_(torch.eye(2)[labels].T)
    shipped.weight.copy_(torch.eye(2)[torch.cat([1 - labels[:lost], labels[lost:]])].T)
    report = truing.check("drift", shipped, original=original, labelled=(inputs, labels), quiet=True)
    assert report.finding("drift", "shipped").verdict == verdict
