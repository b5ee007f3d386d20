import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from truing.compression.flexhinm import permutation
from truing.compression.flexhinm.gates import hard_concrete, initial_log_alpha, penalty
from truing.compression.flexhinm.layout_search import choose_layout, importance_of, kept_counts, narrow_layout
from truing.compression.flexhinm.regions import (
    best_pairs,
    grid_search,
    max_groups,
    rank_columns,
    search_boundary,
    split_regions,
)
from truing.compression.flexhinm.settings import FlexHinmOptions
from truing.compression.pruners import sparsegpt, wanda_mask
from truing.compression.sparsity import Sparsity
from truing.models.packed import linear
from truing.models.packed.layout import Layout, tiled, vectors
from truing.models.packed.matrices import PackedMatrix

seeds = st.integers(0, 10_000)
fewer = settings(max_examples=30)
hierarchies = st.builds(
    FlexHinmOptions,
    tile_rows=st.sampled_from([1, 2, 5, 8, 64]),
    regions=st.sampled_from(["flexible", "hinm", "vectors"]),
    permute=st.booleans(),
)


@st.composite
def matrices(draw):
    """Weights whose columns differ in scale, some with ties and zeros; and how many of them a row keeps."""
    generator = torch.Generator().manual_seed(draw(seeds))
    outputs, inputs = draw(st.integers(1, 20)), draw(st.integers(2, 45))
    weight = torch.randn(outputs, inputs, generator=generator) * torch.randn(inputs, generator=generator).exp()
    return weight.round() if draw(st.booleans()) else weight, draw(st.integers(1, inputs))


def chosen(importance, kept, /, **options):
    return choose_layout(importance, kept, FlexHinmOptions(**options), np.random.default_rng(0))


def kept_by(importance, layout):
    return float((importance.double() * layout.mask()).sum())


def at_boundary(importance, kept, count, tile_rows, *, paired=False):
    rows = torch.arange(len(importance))
    tiles = tiled(importance, rows, tile_rows)
    dense, groups = split_regions(rank_columns(tiles), kept, count, paired=paired)
    return Layout(importance.shape[1], rows, dense, groups, best_pairs(vectors(tiles, groups)))


@pytest.mark.parametrize(("pruned", "dense", "grouped"), [(0.5, 0, 1), (0.6, 0.1, 0.75), (0.75, 0.25, 0)])
def test_the_shares_of_the_regions_at_75_percent(pruned, dense, grouped):
    regions = at_boundary(torch.ones(2, 40), 10, round(40 * (0.75 - pruned) / 2), 2).regions
    assert (regions[2] / 40, regions[0] / 40, regions[1] / (40 - regions[2])) == (pruned, dense, grouped)


def test_the_search_finds_the_boundary_that_equals_the_best_unstructured_mask():
    importance = torch.tensor([[9.0, 8, 5, 1, 4, 1, 1, 0], [9, 8, 1, 5, 1, 4, 0, 1]])
    assert [kept_by(importance, at_boundary(importance, 4, count, 2)) for count in range(3)] == [46, 52, 44]
    found = {
        regions: chosen(importance, 4, tile_rows=2, permute=False, regions=regions)
        for regions in ("vectors", "flexible", "hinm")
    }
    assert [kept_by(importance, layout) for layout in found.values()] == [46, 52, 44]
    assert found["flexible"].regions == (2, 4, 2)
    assert importance.flatten().topk(8).values.sum() == 52


def test_permuting_the_rows_doubles_what_vector_pruning_keeps():
    importance = torch.tensor([[9.0, 9, 0, 0], [0, 0, 9, 9]] * 2)
    found = [chosen(importance, 2, tile_rows=2, regions="vectors", permute=permute) for permute in (False, True)]
    assert [kept_by(importance, layout) for layout in found] == [36, 72]


def test_permuting_the_columns_spreads_the_strong_ones_over_the_groups():
    importance = torch.tensor([[5.0, 5, 5, 5, 1, 1, 1, 1]])
    found = [chosen(importance, 4, regions="hinm", permute=permute) for permute in (False, True)]
    assert [kept_by(importance, layout) for layout in found] == [12, 20]
    # The assignment alone gets there too, from the columns' own order.
    groups = permutation.permute_columns(importance[..., None], found[0].groups, np.random.default_rng(0))
    assert importance[0, groups[0]].topk(2).values.sum() == 20


def test_planted_families_of_rows_are_gathered_across_more_tiles_than_a_pool_holds():
    family = torch.randperm(160, generator=torch.Generator().manual_seed(0)) % 2
    importance = torch.eye(2)[family].repeat_interleave(4, 1)
    found = [chosen(importance, 4, tile_rows=4, regions="vectors", permute=permute) for permute in (False, True)]
    assert kept_by(importance, found[0]) / 640 < 0.75 < 0.9 < kept_by(importance, found[1]) / 640


def test_clusters_are_balanced_and_hold_like_profiles():
    profiles = torch.eye(3).repeat(4, 1)
    clusters = permutation.balanced_clusters(profiles, 4, np.random.default_rng(0))
    assert sorted(sorted(cluster) for cluster in clusters.tolist()) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


@given(matrices(), hierarchies)
def test_every_layout_is_legal_packs_without_loss_and_computes_what_its_matrix_does(matrix, hierarchy):
    weight, kept = matrix
    layout = chosen(weight.square(), kept, **hierarchy.model_dump())
    mask = layout.mask()
    assert mask.sum(1).tolist() == [kept] * len(weight)
    for rows, dense, groups in zip(layout.rows.split(layout.tile_rows), layout.dense, layout.groups, strict=True):
        assert mask[rows][:, dense].all()
        assert (mask[rows][:, groups].sum(2) == 2).all()
    pruned = weight.masked_fill(~mask, 0)
    packed = PackedMatrix.of(pruned, layout)
    assert packed.fault() is None
    assert torch.equal(packed.unpacked().view(torch.int32), pruned.view(torch.int32))
    assert torch.equal(Layout.from_tensors(packed.tensors, layout.inputs, hierarchy.tile_rows).mask(), mask)
    inputs, bias = torch.linspace(-1, 1, 6 * layout.inputs).view(2, 3, -1), torch.nn.Parameter(weight[:, 0])
    assert torch.allclose(linear.PackedLinear(packed, bias)(inputs), inputs @ pruned.T + bias, atol=1e-4)


@given(matrices(), st.sampled_from([1, 3, 8]), st.booleans())
@fewer
def test_the_search_equals_a_full_scan_which_lies_between_its_ends_and_unstructured(matrix, tile_rows, paired):
    importance, kept = matrix[0].square(), matrix[1]
    most, tiles = max_groups(importance.shape[1], kept), tiled(importance, torch.arange(len(importance)), tile_rows)
    scan = [kept_by(importance, at_boundary(importance, kept, at, tile_rows, paired=paired)) for at in range(most + 1)]
    assert scan[search_boundary(tiles, rank_columns(tiles), kept, most, paired=paired)] == pytest.approx(max(scan))
    assert max(scan) <= importance.double().topk(kept).values.sum() + 1e-6
    assert not paired or all(later >= earlier - 1e-6 for earlier, later in itertools.pairwise(scan))


@given(st.integers(33, 3000), st.floats(0, 1))
def test_a_long_search_finds_the_bottom_of_a_valley_in_few_tries(last, where):
    tried, bottom = set(), round(where * last)
    assert grid_search(range(last + 1), lambda at: tried.add(at) or abs(at - bottom)) == bottom
    assert {0, last} <= tried
    assert len(tried) < 30


@given(matrices(), seeds)
@fewer
def test_no_number_of_rounds_lowers_what_is_kept(matrix, seed):
    importance, kept = matrix[0].square(), matrix[1]
    start = at_boundary(importance, kept, max_groups(importance.shape[1], kept), 4)
    tiles, by_rows, by_columns = tiled(importance, start.rows, 4), [], []
    for rounds in range(4):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(permutation, "MAX_ROUNDS", rounds)
            rows = permutation.permute_rows(importance, 4, kept, np.random.default_rng(seed))
            groups = permutation.permute_columns(tiles, start.groups, np.random.default_rng(seed))
        by_rows.append(tiled(importance, rows, 4).sum(2).topk(kept).values.sum())
        by_columns.append(vectors(tiles, groups).topk(2, dim=2).values.sum())
    for series in (by_rows, by_columns):
        assert all(later >= earlier * (1 - 1e-5) for earlier, later in itertools.pairwise(series))


@given(matrices(), hierarchies, st.lists(st.integers(0, 6), min_size=1, max_size=3))
def test_each_stage_lies_inside_the_one_before_and_leaves_its_groups_whole(matrix, hierarchy, drops):
    importance, kept = matrix[0].square(), matrix[1]
    old = chosen(importance, kept, **hierarchy.model_dump())
    for drop in drops:
        kept -= 2 * min(drop, (kept - 1) // 2)
        importance = importance.flip(1)  # Training changes what matters.
        random = np.random.default_rng(0)
        new, is_new = narrow_layout(importance, old, kept, hierarchy, random)
        assert not (new.mask() & ~old.mask()).any()
        assert new.mask().sum(1).tolist() == [kept] * len(importance)
        assert PackedMatrix.of(importance, new).fault() is None
        for tile, groups in enumerate(new.groups):
            assert all(group in old.groups[tile].tolist() for group in groups[~is_new[tile]].tolist())
            assert torch.isin(groups[is_new[tile]], old.dense[tile]).all()
        old = new


@given(st.lists(st.integers(24, 200), min_size=6, max_size=9), st.integers(1, 95))
def test_the_sparsity_reached_is_within_a_point_of_the_target(widths, percent):
    shapes = {str(at): torch.Size([32, inputs]) for at, inputs in enumerate(widths)}
    counts = kept_counts(shapes, Fraction(percent, 100))
    assert abs(1 - sum(counts.values()) / sum(widths) - percent / 100) <= 0.01
    assert all(abs(counts[name] - shape[1] * (1 - percent / 100)) < 1 for name, shape in shapes.items())


def test_the_three_scores_and_that_a_tile_of_one_row_is_wanda():
    generator = torch.Generator().manual_seed(0)
    weight, inputs = torch.randn(6, 16, generator=generator), torch.randn(40, 16, generator=generator)
    gram = inputs.T @ inputs
    damped = gram + 0.01 * gram.diagonal().mean() * torch.eye(16)
    assert torch.equal(importance_of(weight, gram, "magnitude"), weight**2)
    assert torch.allclose(importance_of(weight, gram, "activation"), weight**2 * inputs.norm(dim=0) ** 2)
    assert torch.allclose(importance_of(weight, gram, "obs"), weight**2 / (2 * damped.inverse().diagonal()))
    layout = chosen(importance_of(weight, gram.diagonal(), "activation"), 4, tile_rows=1)
    assert torch.equal(layout.mask(), ~wanda_mask(weight, gram.diagonal(), Sparsity.parse("75%")))


def test_sparsegpt_under_a_given_mask_is_sparsegpt_that_chose_that_mask():
    generator = torch.Generator().manual_seed(0)
    weight, inputs = torch.randn(4, 140, generator=generator), torch.randn(300, 140, generator=generator)
    own = sparsegpt(weight, inputs.T @ inputs, Sparsity.parse("2:4"))
    assert torch.equal(sparsegpt(weight, inputs.T @ inputs, own == 0), own)
    assert torch.equal(sparsegpt(weight, torch.eye(140), own == 0), weight * (own != 0))


@pytest.mark.parametrize("log_alpha", [0.0, -2.0])
def test_the_chances_of_a_hard_concrete_gate(log_alpha):
    torch.manual_seed(0)
    gates = hard_concrete(torch.full((200_000,), log_alpha), 2 / 3)
    is_open = expit(log_alpha + 2 / 3 * math.log(11))
    assert log_alpha or is_open == pytest.approx(0.8318, abs=1e-4)
    assert (gates > 0).float().mean() == pytest.approx(is_open, abs=0.004)  # Four standard errors.
    assert (gates > 0.5).float().mean() == pytest.approx(expit(log_alpha), abs=0.005)


def test_the_penalty_averages_over_all_layers_gates_and_groups():
    legal, three = torch.tensor([1.0, 0, 1, 0]).view(1, 4, 1), torch.tensor([1.0, 1, 1, 0]).view(1, 4, 1)
    assert penalty([legal.repeat(3, 1, 1), three]) == pytest.approx(0.01 * 9 / 16 + 1 / 4)


def test_a_packed_layer_never_reads_an_input_that_no_tile_keeps():
    weight = torch.randn(8, 16, generator=torch.Generator().manual_seed(0)) * (torch.arange(16) < 12)
    layout = chosen(weight.square(), 4, tile_rows=4)
    inputs = torch.ones(16).masked_fill(torch.arange(16) >= 12, torch.nan)
    assert torch.allclose(linear.PackedLinear(PackedMatrix.of(weight, layout))(inputs), (weight * layout.mask()).sum(1))


def test_the_semi_structured_path_hands_over_legal_tiles_once_and_gives_the_same_outputs(monkeypatch):
    """With a stand-in for the conversion, which needs a GPU."""
    weight, handed = torch.randn(40, 100, generator=torch.Generator().manual_seed(0)), []
    layout = at_boundary(weight.square(), 40, 15, 32)
    layer, inputs = linear.PackedLinear(PackedMatrix.of(weight, layout)), weight[:3]
    monkeypatch.setattr(linear, "_has_sparse_cores", lambda _: True)
    monkeypatch.setattr(torch.sparse, "to_sparse_semi_structured", lambda tile: handed.append(tile) or tile)
    for _ in range(2):
        assert torch.allclose(layer(inputs), inputs @ (weight * layout.mask()).T, atol=1e-4)
    assert [tile.shape for tile in handed] == [(32, 64)] * 2
    assert all(tile.view(-1, 4).count_nonzero(1).max() == 2 for tile in handed)


def test_gates_start_at_the_greedy_choice_and_a_near_tie_starts_close():
    start = initial_log_alpha(torch.tensor([1.1, 0.0, 1e6, 1.0]).view(1, 4, 1)).flatten().tolist()
    assert start == pytest.approx([0.0477, -2, 2, -0.0477], abs=1e-4)
