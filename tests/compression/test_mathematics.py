import math
from fractions import Fraction

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from truing import InputError
from truing.compression import pruners
from truing.compression.pruners import lowest, magnitude_mask, sparsegpt, wanda_mask
from truing.compression.quantization import quantize_int4, quantize_int8
from truing.compression.sparsity import Sparsity

seeds = st.integers(0, 10_000)
shares = st.integers(0, 99).map(lambda percent: Sparsity(Fraction(percent, 100)))
HALF, TWO_OF_FOUR = Sparsity.parse("0.5"), Sparsity.parse("2:4")


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("rounded", "kind"), [(quantize_int4, "Q4_0"), (quantize_int8, "Q8_0")])
@given(seed=seeds, inputs=st.integers(1, 100), scale=st.sampled_from([1e-6, 0.02, 1, 300]), is_coarse=st.booleans())
def test_quantization_gives_exactly_the_values_of_llama_cpp(rounded, kind, seed, inputs, scale, is_coarse):
    weight = normal(seed, 5, inputs)
    weight = (weight.round() if is_coarse else weight) * scale  # Coarse values bring ties and empty groups.
    padded, kind = np.pad(weight.numpy(), ((0, 0), (0, -inputs % 32))), gguf.GGMLQuantizationType[kind]
    expected = gguf.dequantize(gguf.quantize(padded, kind), kind)[:, :inputs]
    assert np.array_equal(rounded(weight).numpy(), expected)


@given(seeds, st.integers(1, 130), shares, st.booleans())
def test_exactly_the_floor_of_the_share_goes_even_with_ties(seed, inputs, sparsity, has_ties):
    weight = normal(seed, 3, inputs).round() if has_ties else normal(seed, 3, inputs)
    assert wanda_mask(weight, torch.ones(inputs), sparsity).sum(1).tolist() == [math.floor(sparsity.share * inputs)] * 3
    mask = magnitude_mask(weight, sparsity)
    assert mask.sum() == math.floor(sparsity.share * 3 * inputs)
    assert not mask.any() or weight[mask].abs().max() <= weight[~mask].abs().min()


@given(seeds, st.integers(1, 40), st.sampled_from(["2:4", "1:4", "4:8", "2:3"]))
def test_n_of_every_m_neighbours_are_kept(seed, inputs, pattern):
    kept, group = map(int, pattern.split(":"))
    weight, samples = normal(seed, 3, inputs), normal(seed + 1, 60, inputs)
    sparsity = Sparsity.parse(pattern)
    for survivors in (~magnitude_mask(weight, sparsity), sparsegpt(weight, samples.T @ samples, sparsity) != 0):
        for part in survivors.split(group, dim=1):
            assert part.sum(1).tolist() == [min(kept, part.shape[1])] * 3


@given(seeds, shares, shares)
def test_masks_are_nested_in_the_share(seed, first, second):
    scores = normal(seed, 4, 30).abs().round()
    small, large = (lowest(scores, share, per_row=True) for share in sorted([first, second], key=lambda s: s.share))
    assert not (small & ~large).any()


@given(seeds)
def test_scaling_an_input_and_its_column_inversely_keeps_wandas_mask(seed):
    weight, squares, scale = (
        normal(seed, 6, 16),
        normal(seed + 1, 16).square(),
        2.0 ** normal(seed + 2, 16).mul(3).round(),
    )
    assert torch.equal(wanda_mask(weight / scale, squares * scale**2, HALF), wanda_mask(weight, squares, HALF))


@given(seeds)
def test_with_uncorrelated_inputs_sparsegpt_is_wanda(seed):
    weight, squares = normal(seed, 6, 16), normal(seed + 1, 16).square() + 0.1
    expected = weight.masked_fill(wanda_mask(weight, squares, TWO_OF_FOUR), 0)
    assert torch.equal(sparsegpt(weight, squares.diag(), TWO_OF_FOUR, damping=0), expected)


@given(seeds)
def test_removing_a_rows_first_weight_is_the_least_squares_refit(seed):
    samples, weight = normal(seed, 50, 8).double(), normal(seed + 1, 1, 8).double().sign() * 2
    weight[0, 0] = 0.01
    pruned = sparsegpt(weight, samples.T @ samples, Sparsity(Fraction(1, 8)), damping=0)
    refit = torch.linalg.lstsq(samples[:, 1:], samples @ weight[0]).solution
    assert pruned[0, 0] == 0
    assert torch.allclose(pruned[0, 1:], refit, atol=1e-9)


def test_updating_later_blocks_in_one_batch_changes_nothing(monkeypatch):
    weight, samples = normal(0, 5, 44).double(), (normal(1, 200, 44) @ normal(2, 44, 44)).double()
    at_once = sparsegpt(weight, samples.T @ samples, TWO_OF_FOUR)
    monkeypatch.setattr(pruners, "BLOCK_COLUMNS", 8)
    assert torch.allclose(sparsegpt(weight, samples.T @ samples, TWO_OF_FOUR), at_once, atol=1e-9)


def test_sparsegpt_beats_wanda_on_correlated_inputs_and_zeroes_dead_ones():
    weight, samples = normal(0, 20, 200), normal(1, 400, 200) @ normal(2, 200, 200)
    samples[:, 7] = 0
    adjusted = sparsegpt(weight, samples.T @ samples, HALF)
    masked = weight.masked_fill(wanda_mask(weight, samples.square().sum(0), HALF), 0)
    assert (samples @ (adjusted - weight).T).norm() < 0.8 * (samples @ (masked - weight).T).norm()
    assert (adjusted == 0).sum() == 2000
    assert not adjusted[:, 7].any()


def test_sparsity_zero_changes_nothing():
    weight, nothing = normal(0, 4, 8), Sparsity.parse("0")
    assert torch.equal(sparsegpt(weight, torch.zeros(8, 8), nothing), weight)
    assert not magnitude_mask(weight, nothing).any()


def test_a_failed_factorisation_is_never_passed_over():
    with pytest.raises(InputError, match="cannot factorise"):
        sparsegpt(normal(0, 4, 8), torch.full((8, 8), torch.nan), HALF)


def test_small_weights_can_hold_a_sign_that_pruning_flips():
    weight = torch.tensor([[1.0] * 40 + [-0.975] * 40 + [-0.1] * 20])
    fifth = Sparsity.parse("20%")
    assert weight.sum().item() == pytest.approx(-1, abs=1e-4)
    for mask in (magnitude_mask(weight, fifth), wanda_mask(weight, torch.ones(100), fifth)):
        assert weight.masked_fill(mask, 0).sum().item() == pytest.approx(1, abs=1e-4)
