from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from imblearn.over_sampling import SMOTE

from truing.privacy.leakage.attacks import run_attack
from truing.privacy.leakage.coordinates import Space, nearest
from truing.privacy.leakage.matching import match_records
from truing.privacy.leakage.point_cloud import search_lines
from truing.privacy.leakage.precision import Precision
from truing.privacy.leakage.row_order import leading_rows, looks_topped_up
from truing.privacy.leakage.smote import Smote, approximate_recall_bound, recall_bound

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=15)
seeds = st.integers(0, 2**32 - 1)
CORNERS = np.random.default_rng(0).normal(size=(4, 3))


def attack(rows):
    space = Space.of(rows, [Precision.of(column) for column in rows.T])
    result = run_attack(space.points(rows), space)
    return result, space.values(result.records(space.points(rows)))


def same(records, expected):
    return len(records) == len(expected) and match_records(records, expected, np.full(expected.shape[1], 1e-6)).all()


def on_edges(places):
    return np.array([one + place * (other - one) for one, other in combinations(CORNERS, 2) for place in places])


def smoted(seed, real=30, new=600, columns=5):
    rng = np.random.default_rng(seed)
    parents = rng.normal(size=(real, columns))
    return parents, Smote(parents).sample(new, rng)


@pytest.mark.parametrize("places", [(0.2, 0.45, 0.9), (0.25, 0.5, 0.75)])
def test_the_edges_of_a_tetrahedron_give_its_corners(places):
    rows = on_edges(places)
    result, records = attack(rows)
    assert same(records, CORNERS)
    assert not result.is_mixed
    result, _ = attack(np.concatenate([CORNERS, rows]))
    assert (result.is_mixed, result.picked.tolist(), len(result.rebuilt)) == (True, [0, 1, 2, 3], 0)


def test_a_corner_needs_three_lines():
    assert same(attack(on_edges((0.2, 0.45, 0.9))[1:])[1], CORNERS[2:])


@seeded
@given(seeds, st.integers(3, 20))
def test_continuous_data_has_no_lines(seed, columns):
    rows = np.random.default_rng(seed).normal(size=(200, columns))
    result, _ = attack(rows)
    assert len(result.lines) == len(result) == 0
    assert search_lines(rows, np.random.default_rng(0))[1].on_lines == 0


@seeded
@given(seeds)
def test_real_rows_are_picked_out_in_any_order_and_after_any_affine_map(seed):
    parents, new = smoted(seed)
    rng = np.random.default_rng(seed)
    matrix, shift = np.linalg.qr(rng.normal(size=(5, 5)))[0] * rng.uniform(0.5, 2, 5), rng.normal(size=5)
    result, records = attack(rng.permutation(np.concatenate([parents, new])) @ matrix + shift)
    assert result.is_mixed
    assert same(records, parents @ matrix + shift)


@seeded
@given(seeds, st.sampled_from([6, 10, 20]))
def test_every_rebuilt_record_is_real(seed, ratio):
    parents, new = smoted(seed, new=30 * ratio)
    result, records = attack(new)
    assert not result.is_mixed
    assert match_records(records, parents, np.full(5, 1e-6)).sum() == len(records)


def test_recall_keeps_above_its_bound():
    parents, new = smoted(0, real=300, new=3600)
    assert len(attack(new)[1]) / 300 > recall_bound(300, 3600, Smote(parents).mutual_share) > 0.3


def test_it_finds_whatever_the_published_attacks_find(reference):
    real = reference.scaled(np.random.default_rng(1).normal(size=(330, 5)))
    rows, labels = SMOTE(random_state=0).fit_resample(real, (np.arange(330) < 25).astype(int))
    mixed, new = rows[labels == 1], rows[330:]
    assert attack(mixed)[0].picked.tolist() == reference.distin_smote(mixed, 305 / 25) == list(range(25))
    published = reference.recon_smote(new, 280 / 25)
    assert len(published) > 15
    assert match_records(attack(new)[1], published, np.full(5, 1e-6)).all()


def test_rounding_blinds_the_published_attack_and_not_ours(reference):
    parents, new = smoted(2, real=8, new=80)
    assert len(reference.recon_smote(new, 10)) >= 6
    assert len(reference.recon_smote(new.round(3), 10)) == 0
    assert match_records(attack(new.round(3))[1], parents, np.full(5, 1e-2)).sum() >= 6


@pytest.mark.parametrize(("imbalance", "expected"), [(10, 0), (20, 0.551839), (26, 0.792247), (50, 0.994564)])
def test_the_approximate_bound(imbalance, expected):
    assert approximate_recall_bound(imbalance - 1) == pytest.approx(expected, abs=1e-6)


@seeded
@given(st.integers(10, 500), st.integers(12, 40), st.floats(0, 0.9))
def test_the_exact_bound_grows_with_new_rows_and_mutual_neighbours(real, ratio, mutual):
    bound = recall_bound(real, real * ratio, mutual)
    assert bound < recall_bound(real, real * (ratio + 1), mutual) <= 1
    assert bound < recall_bound(real, real * ratio, mutual + 0.1)
    assert recall_bound(10**6, 10**6 * ratio, 0) == pytest.approx(approximate_recall_bound(ratio), abs=1e-5)


@seeded
@given(seeds, st.integers(1, 8), st.sampled_from([0.3, 1, 50, 1000]))
def test_decimals_are_read_from_the_values(seed, decimals, scale):
    precision = Precision.of((scale * np.random.default_rng(seed).normal(size=400)).round(decimals))
    assert precision.step == pytest.approx(10.0**-decimals) or precision.is_float32
    assert precision.step >= 0.999 * 10.0**-decimals


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (lambda values: values, "full precision"),
        (lambda values: values.astype("float32"), "float32"),
        (lambda values: values.astype("float32").astype(str).astype(float), "float32"),
        (lambda values: np.char.mod("%.5g", values).astype(float), "5 significant digits"),
        (lambda values: values.astype(int), "whole numbers"),
    ],
)
def test_a_step_covers_what_writing_lost_and_little_more(write, name):
    values = np.random.default_rng(0).lognormal(2, 1, 3000)
    precision, lost = Precision.of(write(values)), np.abs(write(values) - values).max()
    assert str(precision) == name
    assert lost <= precision.step < 30 * max(lost, 1e-13)


@pytest.mark.parametrize(("size", "columns", "amount"), [(50, 3, 20), (900, 3, 2), (300, 20, 5), (1200, 20, 5)])
def test_every_way_to_search_gives_the_same_neighbours(size, columns, amount):
    points = np.random.default_rng(0).normal(size=(size, columns))
    expected = np.linalg.norm(points[:40, None] - points, axis=2).argsort(axis=1)[:, :amount]
    assert (nearest(points, points, amount)[:40] == expected).all()


def test_a_record_matches_one_true_row_and_a_true_row_counts_once():
    truth, leeway = np.array([[0.0, 0], [0.1, 0], [5, 5], [5, 5]]), np.full(2, 0.2)
    assert match_records(np.array([[0.05, 0]]), truth, leeway).sum() == 1
    assert match_records(np.array([[5.0, 5], [5.1, 5]]), truth, leeway).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("labels", "leading", "is_topped_up"),
    [
        ("aaaab" * 10 + "a" + "b" * 31, {"b": 10}, True),
        ("aaaabc" * 10 + "a" + "b" * 31 + "c" * 31, {"b": 10, "c": 10}, True),
        ("a" * 40 + "b" * 40, {}, False),
        ("ab" * 40, {}, False),
        ("a" * 90 + "b" * 90 + "a" * 30 + "b" * 30, {"b": 90}, False),
    ],
)
def test_an_appended_block_is_told_from_sorted_and_stacked_files(labels, leading, is_topped_up):
    classes = {name: np.flatnonzero(np.array(list(labels)) == name) for name in set(labels)}
    assert leading_rows(classes) == leading
    assert looks_topped_up("b", leading, classes) == is_topped_up
