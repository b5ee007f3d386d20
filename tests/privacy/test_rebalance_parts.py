"""What the privacy guarantee rests on: the split, the bounds, the noise and the spending of the budget."""

import datetime
import tomllib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truing import InputError
from truing.data.tables import Table, read_table
from truing.privacy.rebalancing.artefact import ClassWeights, load_weights
from truing.privacy.rebalancing.bounds import read_bounds
from truing.privacy.rebalancing.budget import sample_once
from truing.privacy.rebalancing.domains import Categories, Range
from truing.privacy.rebalancing.estimation import without_stray_tails
from truing.privacy.rebalancing.mechanisms import UNCOUNTED, Curator
from truing.privacy.rebalancing.settings import WeightsFile
from truing.privacy.rebalancing.split import split_table
from truing.privacy.rebalancing.synthesis import synthesize
from truing.privacy.rebalancing.template import draft_bounds

SIZE = 4000


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    is_rare, height = rng.random(SIZE) < 0.2, rng.normal(170, 10, SIZE)
    columns = {
        "id": np.arange(SIZE),
        "height": height.round(1),
        "weight": (height - 100 + rng.normal(0, 3, SIZE)).round(),
        "score": np.where(rng.random(SIZE) < 0.3, np.nan, rng.integers(0, 5, SIZE) + 5 * is_rare),
        "seen": pd.Timestamp("2023-03-01") + pd.to_timedelta(rng.integers(0, 400, SIZE), unit="D"),
        'ci"ty': ["Tinyville", *rng.choice(["Paris", "Köln"], SIZE - 1)],
        "y": is_rare.astype(int),
    }
    return read_table(pd.DataFrame(columns))


def drafted(table):
    return tomllib.loads(draft_bounds(table, "y", None)) | {"confirmed": True}


def test_one_more_row_moves_no_other_across_the_split(table):
    def sides(frame, seed=0):
        return split_table(read_table(frame), "y", ["weight"], None, seed).rows.set_index("id")["is_held_out"]

    frame = table.frame[["weight", "y"]]  # Most of these rows have equals.
    before = sides(frame)
    assert before.mean() == pytest.approx(0.25, abs=0.03)
    # The first also turns a column of whole numbers into one of floats.
    for extra in (pd.DataFrame({"weight": [70.5], "y": [1]}), frame[:1]):
        after = sides(pd.concat([extra, frame[::-1]]))
        assert len(after) == SIZE + 1
        assert after[before.index].equals(before)
    assert not sides(frame, seed=1).equals(before)


def test_the_template_hides_identifiers_rare_categories_and_extremes(table):
    assert tomllib.loads(draft_bounds(table, "y", None))["confirmed"] is False
    assert drafted(table)["columns"] == {
        "height": {"min": 130, "max": 210, "decimals": 1},
        "weight": {"min": 30, "max": 110, "decimals": 0},
        "score": {"min": 0, "max": 10, "decimals": 0, "missing": True},
        "seen": {"min": datetime.date(2023, 1, 1), "max": datetime.date(2024, 12, 31)},
        'ci"ty': {"categories": ["Köln", "Paris"]},
        "y": {"categories": [0, 1]},
    }


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.floats(-1e12, 1e12, width=64) | st.floats(-1e-3, 1e-3), min_size=3, max_size=6, unique=True))
def test_any_drafted_range_can_be_read_and_holds_its_column(values):
    table = Table("t", pd.DataFrame({"x": values, "z": np.arange(len(values)), "y": np.arange(len(values)) % 2}))
    domain = read_bounds(drafted(table), table, "y", None).columns.get("x")
    assert domain is None or not domain.is_outside(table.frame["x"]).any()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"hieght": {"min": 0, "max": 1}}, "Did you mean height"),
        ({"HEIGHT": {"min": 0, "max": 300}}, "listed twice"),
        ({"height": {"min": 1.0, "max": 2.5}}, "column height: most of the column's values lie outside"),
        ({"height": {"min": 300, "max": 0}}, "min must be below max"),
        ({"height": {"min": 0}}, "give either min and max, or categories"),
        ({"height": {"min": 0, "maximum": 300}}, "no key 'maximum'"),
        ({"height": {"min": "0", "max": 300}}, "min cannot be '0'"),
        ({"height": {"min": 0, "max": 1e300}}, "fewer decimals"),
        ({"height": [0, 300]}, r"it cannot be \[0, 300\]"),
        ({"seen": {"min": 0, "max": 1}}, "must be dates"),
        ({'ci"ty': {"min": 0, "max": 1}}, "holds text"),
        ({'ci"ty': {"categories": ["Paris", "Paris "]}}, "each once"),
        ({"y": {"min": 0, "max": 1}}, "must list the classes of y"),
    ],
)
def test_faults_in_the_bounds_name_their_column(table, columns, message):
    content = drafted(table)
    with pytest.raises(InputError, match=message):
        read_bounds(content | {"columns": content["columns"] | columns}, table, "y", None)


def test_a_person_is_never_released_and_needs_a_limit_on_rows(table):
    content = drafted(table)
    with pytest.raises(InputError, match=r"(?s)rows_per_person = 3.*names the person"):
        read_bounds(content, table, "y", "weight")
    with pytest.raises(InputError, match="Add --person-id"):
        read_bounds(content | {"rows_per_person": 2}, table, "y", None)


@pytest.mark.parametrize(
    "domain", [Range(-50, 1234, 2), Range(0, 3, 0), Range(0, 999, 0, are_dates=True), Categories(("a", "b"))]
)
def test_a_value_sampled_from_a_cell_falls_in_that_cell(domain):
    cells = np.tile(np.arange(domain.size + 1), 20)
    values = domain.decode(cells, np.random.default_rng(0))
    assert np.array_equal(domain.encode(values), cells)
    assert not domain.is_outside(values).any()


def test_the_noise_is_as_wide_as_epsilon_and_the_rows_of_a_person_demand():
    cells = np.array([0] * 5000 + [UNCOUNTED] * 5000)
    counts = Curator(epsilon=0.5, rows_per_person=3).counts([cells], [4000], share=0.25)
    assert counts[0] == pytest.approx(5000, abs=600)
    # The mean size of Laplace noise is its scale. From 4,000 draws that is known to 1.6%.
    assert np.abs(counts[1:]).mean() == pytest.approx(3 / (0.5 * 0.25), rel=0.1)


def test_a_query_beyond_the_budget_is_refused():
    curator = Curator(epsilon=1, rows_per_person=1)
    assert curator.best([0, 10_000, 0], share=0.6) == 1
    with pytest.raises(RuntimeError, match="exceed the privacy budget"):
        curator.counts([np.array([0])], [1], share=0.5)


@pytest.mark.parametrize("epsilon", [0.001, 0.3, 20])
def test_the_whole_budget_is_spent_and_no_more(table, epsilon):
    curator = Curator(epsilon, 1)
    rows = synthesize(table.frame, "y", read_bounds(drafted(table), table, "y", None), curator)
    assert 0.999 * epsilon < curator.spent <= epsilon
    assert rows["y"].mean() == 0.5
    assert set(rows['ci"ty']) <= {"Köln", "Paris"}
    assert rows.drop(columns="score").notna().all(axis=None)


def test_with_a_delta_the_budget_is_what_the_gaussian_mechanism_allows(table):
    curator = Curator(20, 1, 1e-6)
    synthesize(table.frame, None, read_bounds(drafted(table), table, "y", None), curator)
    # Between the rho of Bun and Steinke's conversion, and that of an exact account of one Gaussian.
    assert 3.89 < curator.spent < 5.3
    assert Curator(1, 2, 1e-6).noise(1) == pytest.approx(2 * 4.53, abs=0.02)


def test_noise_in_the_empty_ends_of_a_range_makes_no_values():
    noisy = np.array([9.0, -4, -8, 2, 300, 500, 60, -7, -2, 14, -19, -19, 70])
    assert np.flatnonzero(without_stray_tails(noisy, noise=15)).tolist() == [4, 5, 6, 12]


def test_an_ample_budget_keeps_classes_gaps_and_correlations(table):
    rows = synthesize(table.frame, "y", read_bounds(drafted(table), table, "y", None), Curator(20, 1))
    assert len(rows) == pytest.approx(2 * (table.frame["y"] == 0).sum(), rel=0.05)
    assert rows.groupby("y")["score"].mean().tolist() == pytest.approx([2, 7], abs=0.5)
    assert rows["score"].isna().mean() == pytest.approx(0.3, abs=0.08)
    assert rows["height"].corr(rows["weight"].astype(float)) > 0.7
    assert rows["seen"].between("2023-01-01", "2024-12-31").all()


def test_real_rows_reach_the_release_only_through_the_noisy_answers(table, monkeypatch):
    class Deaf(Curator):
        def counts(self, columns, shape, share):
            return np.full(shape, 500.0)

        def best(self, scores, share):
            return 0

    seeded = np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda: seeded(0))
    bounds = read_bounds(drafted(table), table, "y", None)
    one, other = (synthesize(rows, "y", bounds, Deaf(20, 1)) for rows in (table.frame, table.frame[:0]))
    pd.testing.assert_frame_equal(one, other)


def test_a_sample_is_repeated_only_if_none_of_it_got_out(tmp_path):
    def killed():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sample_once(killed, tmp_path)
    first = sample_once(lambda: pd.DataFrame({"x": [1]}), tmp_path)
    pd.testing.assert_frame_equal(sample_once(killed, tmp_path), first)
    [stored] = tmp_path.iterdir()
    stored.write_bytes(stored.read_bytes()[:-20])
    with pytest.raises(InputError, match="could spend the budget twice"):
        sample_once(killed, tmp_path)


def test_loaded_weights_apply_their_thresholds(tmp_path):
    weights = ClassWeights(label="y", weights={"0": 0.5, "1": 4, "2": 8}, thresholds={"1": 0.6, "2": 0.2})
    probabilities = [[0.1, 0.4, 0.5], [0.0, 0.4, 0.6], [0.3, 0.05, 0.65]]
    assert weights.predict(probabilities, [2, 0, 1]).tolist() == [0, 1, 2]
    assert weights.sample_weight([2.0, 0.0]).tolist() == [8, 0.5]
    with pytest.raises(InputError, match="no weight for the class '3'"):
        weights.sample_weight([3])
    (path := tmp_path / "weights.json").write_text(weights.as_json().replace("0.6", "6"))
    with pytest.raises(InputError, match=r"weights\.json, at thresholds"):
        load_weights(WeightsFile(), path)
