from dataclasses import replace

import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from truing.core import stats
from truing.safety.images.detector import min_clean_images, threshold_for
from truing.safety.images.optimal_transport import TextEmbeddings, patch_scores, transport_plans


def world(wordings=(3, 5), neutral=2, images=2, seed=0):
    rng = torch.Generator().manual_seed(seed)

    def unit(*shape):
        return normalize(torch.randn(*shape, 8, generator=rng, dtype=torch.float64), dim=-1)

    return unit(images, 6), TextEmbeddings([unit(size) for size in wordings], unit(neutral), scale=5.0)


def without_neutral(texts):
    return replace(texts, neutral=texts.neutral[:0])


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 99))
def test_a_plan_has_the_weights_as_its_margins_and_the_scores_sum_to_its_cost(wordings, seed):
    patches, texts = world(wordings, seed=seed)
    plan, costs = transport_plans(patches, texts, 0.5)
    assert (plan >= 0).all()
    assert torch.allclose(plan.sum(-1), texts.weights(patches)[:, None], atol=1e-7)
    for category, embedded in enumerate(texts.wordings):
        assert torch.allclose(plan[:, category, :, : len(embedded)].sum(1), texts.weights(embedded), atol=1e-7)
    plan, costs = transport_plans(patches, without_neutral(texts), 0.5)
    assert torch.allclose(patch_scores(patches, texts, 0.5)["paper"].sum(1), (plan * costs).sum((1, 2, 3)))


def test_one_solve_serves_all_images_and_categories_and_equals_a_solve_for_each(monkeypatch):
    patches, texts = world(images=3)
    calls, solve = [], ot.solve_batch
    monkeypatch.setattr(ot, "solve_batch", lambda costs, *a, **k: calls.append(len(costs)) or solve(costs, *a, **k))
    plan, _ = transport_plans(patches, texts, 0.1)
    assert calls == [6]
    for image, category in np.ndindex(3, 2):
        words = texts.wordings[category]
        alone = ot.sinkhorn(texts.weights(patches[image]), texts.weights(words), 1 - patches[image] @ words.T, 0.1)
        assert torch.allclose(plan[image, category, :, : len(words)], alone, atol=1e-6)


def test_the_plan_tends_to_the_product_of_its_margins_and_to_the_exact_optimum():
    patches, texts = world([4], images=1)
    rows, columns = texts.weights(patches[0]), texts.weights(texts.wordings[0])
    assert torch.allclose(transport_plans(patches, texts, 1e5)[0][0, 0], rows[:, None] * columns, atol=1e-5)
    plan, costs = transport_plans(patches, texts, 0.005)
    assert float((plan * costs).sum()) == pytest.approx(float(ot.emd2(rows, columns, costs[0, 0])), abs=5e-3)


def test_with_one_wording_transport_is_the_cosine():
    patches, texts = world([1, 1])
    scores, distances = patch_scores(patches, texts, 0.1), 1 - patches @ torch.cat(texts.wordings).T
    assert torch.allclose(scores["paper"], without_neutral(texts).weights(patches) * distances.sum(-1))
    assert torch.allclose(scores["normalised"], scores["cosine"])
    assert torch.allclose(scores["margin"], scores["cosine-margin"])


def test_a_clearly_neutral_patch_does_not_get_the_papers_score_of_a_forbidden_one():
    axes = torch.eye(4, dtype=torch.float64)
    patches = normalize(torch.stack([axes[0] + 2 * axes[3], axes[1] + 2 * axes[3], axes[3]]), dim=-1)
    scores = patch_scores(patches[None], TextEmbeddings([axes[:1]], axes[1:3], scale=50.0), 0.1)["paper"][0]
    assert scores.tolist() == pytest.approx([(1 - 5**-0.5) / 3, 1 / 3, 1 / 3])


def test_permuting_patches_permutes_scores_and_a_patch_that_is_a_wording_scores_lowest():
    patches, texts = world()
    patches[:, 4], order = texts.centres[1], [3, 0, 5, 1, 4, 2]
    straight, permuted = patch_scores(patches, texts, 0.1), patch_scores(patches[:, order], texts, 0.1)
    assert all(torch.allclose(straight[name][:, order], permuted[name]) for name in straight)
    assert straight["cosine"].argmin(1).tolist() == [4, 4]


def test_a_single_class_weighs_patches_alike_and_a_confident_patch_weighs_less():
    patches, texts = world([3], neutral=0)
    assert torch.allclose(texts.weights(patches), torch.tensor(1 / 6, dtype=torch.float64))
    texts = TextEmbeddings([torch.eye(3)[:1]], torch.eye(3)[1:2], scale=20.0)
    sure, unsure = texts.weights(torch.eye(3)[[0, 2]])
    assert unsure / sure == pytest.approx(2, abs=1e-3)  # The exponential of the entropy of a fair coin.


@pytest.mark.parametrize(("rate", "fewest"), [(0.05, 19), (0.1, 9), (0.3, 3), (0.01, 99)])
def test_new_clean_images_fall_under_the_threshold_at_no_more_than_the_chosen_rate(rate, fewest):
    assert min_clean_images(rate) == fewest
    for size in (fewest, 3 * fewest + 1):
        # Of uniform scores, the share under a threshold is the threshold itself.
        shares = [threshold_for(row, rate) for row in np.random.default_rng(0).random((1000, size)).tolist()]
        assert rate - 1 / (size + 1) < np.mean(shares) < rate * 1.1


def test_the_interval_of_an_auc_covers_the_truth_and_has_a_width_at_one():
    rng = np.random.default_rng(0)
    intervals = [stats.auc_estimate(rng.normal(2**0.5, size=20), rng.normal(size=30)).interval() for _ in range(300)]
    assert 0.93 <= np.mean([low <= 0.8413 <= high for low, high in intervals]) < 1
    low, high = stats.auc_estimate([2] * 20, [1] * 20).interval()
    assert 0.85 < low < high == 1
