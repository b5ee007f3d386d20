import numpy as np
import pandas as pd
import pytest
from imblearn.over_sampling import ADASYN, SMOTE, SMOTENC, BorderlineSMOTE, RandomOverSampler

from truing.privacy.leakage.class_audit import ClassAudit
from truing.privacy.leakage.point_cloud import search_lines

both_kinds = pytest.mark.parametrize("mixed", [True, False], ids=["mixed", "new rows only"])
PUBLIC = ["ecoli", "abalone", "car_eval_34", "solar_flare_m0", "car_eval_4", "yeast_me2", "mammography", "abalone_19"]


def rare(table):
    return table[table.iloc[:, -1] != "common"]


@both_kinds
def test_it_finds_the_real_rows_from_the_label_alone(mixed, patients, oversample, leakage, score):
    finding, records = leakage(oversample(patients, mixed=mixed))
    assert finding.verdict == "fail"
    assert ("can be picked out" if mixed else "can be rebuilt") in finding.summary
    assert "order" not in finding.summary
    assert score(records, rare(patients)) == (1, 1)
    assert list(records.columns) == list(patients.columns)
    assert set(records["Outcome"]) == {"rare"}
    assert finding.metrics["exposed_records"].value == 25
    assert finding.metrics["oversampling_ratio"].value == pytest.approx(18)
    assert finding.metrics["recall_bound"].value > finding.metrics["approximate_recall_bound"].value > 0.4
    assert [series.shape for series in finding.pictures[0].series] == ["segments", "points"]


def test_the_new_rows_by_themselves_are_one_class_and_still_audited(patients, oversample, leakage, score):
    assert score(leakage(rare(oversample(patients, mixed=False)))[1], rare(patients)) == (1, 1)


@both_kinds
@pytest.mark.parametrize(
    "write",
    [
        lambda rows: rows.round(4),
        lambda rows: rows.astype(dict.fromkeys(rows.columns[:-1], "float32")),
        lambda rows: rows.map(lambda cell: float(f"{cell:.6g}") if isinstance(cell, float) else cell),
        lambda rows: rows.assign(glucose=rows["glucose"] + np.random.default_rng(0).normal(0, 2e-5, len(rows))),
    ],
    ids=["4 decimals", "float32", "6 digits", "jitter"],
)
def test_rounding_hides_nothing(write, mixed, patients, oversample, leakage, score):
    finding, records = leakage(write(oversample(patients, mixed=mixed)))
    assert finding.verdict == "fail"
    assert min(score(records, rare(patients), within=0.01)) >= 0.92


def test_whole_numbers_that_the_sampler_truncated(patients, oversample, leakage, score):
    real = (patients.iloc[:, :-1] * [1, 10, 100, 1000]).astype(int).assign(Outcome=patients["Outcome"])
    finding, records = leakage(oversample(real))
    assert "whole numbers" in finding.summary
    assert finding.metrics["planted_precision"].value > 0.8
    assert min(score(records, rare(real), within=0.03)) > 0.85


@pytest.mark.filterwarnings("ignore:After over-sampling")
def test_several_classes_of_which_one_is_now_the_largest(patients, oversample, leakage, score):
    patients.loc[patients.index % 20 == 3, "Outcome"] = "scarce"
    sampler = SMOTE(sampling_strategy={"rare": 900, "scarce": 50}, random_state=0)
    finding, records = leakage(oversample(patients, sampler))
    assert score(records, rare(patients)) == (1, 1)
    assert "class common" not in finding.summary.lower()
    assert "35.0 new rows" in finding.summary
    assert "1.0 new rows" in finding.summary


@both_kinds
def test_categories_and_gaps_stand_beside_the_numbers(mixed, patients, oversample, leakage, score):
    rng = np.random.default_rng(1)
    real = patients.copy()
    real.insert(0, "ward", rng.choice(["north", "south"], 500))
    real.insert(1, "region", rng.integers(1, 7, 500))
    release = oversample(real, SMOTENC(["ward", "region"], random_state=0), mixed=mixed)
    release.insert(0, "patient_id", np.arange(len(release)))
    release.insert(1, "seen", pd.date_range("2020-01-01", periods=len(release)))
    release.loc[::50, "weight"] = np.nan
    finding, records = leakage(release)
    assert min(score(records, rare(patients))) >= 0.92
    assert set(records["ward"]) == {"north", "south"}
    assert finding.unscored == len(release[::50])
    if not mixed:
        assert records[["patient_id", "seen"]].isna().all(axis=None)
        assert "ward and region are only guesses" in finding.notes[0]


def test_a_column_added_afterwards_does_not_hide_the_lines(patients, oversample, leakage, score):
    release = oversample(patients)
    release.insert(0, "risk", np.random.default_rng(0).random(len(release)))
    assert score(leakage(release)[1], rare(patients)) == (1, 1)


def test_real_rows_that_a_split_took_away_are_rebuilt(patients, oversample, leakage, score):
    finding, records = leakage(oversample(patients).sample(frac=0.75, random_state=0))
    assert "picked out" in finding.summary
    assert "rebuilt" in finding.summary
    assert min(score(records, rare(patients))) >= 0.92


@pytest.mark.parametrize("sampler", [BorderlineSMOTE(random_state=0), ADASYN(random_state=0)])
def test_the_variants_of_smote_leak_too(sampler, patients, oversample, leakage, score):
    assert score(leakage(oversample(patients, sampler))[1], rare(patients)) == (1, 1)


def test_the_order_of_the_rows_is_noticed(patients, oversample, leakage):
    finding, _ = leakage(oversample(patients, shuffled=False))
    assert "the order of the rows gives away" in finding.summary


def test_rounding_that_is_too_coarse_is_no_pass(patients, oversample, leakage):
    real = patients.assign(income=patients["income"] / 20_000, weight=patients["weight"] / 10)
    shuffled, ordered = (leakage(oversample(real, shuffled=shuffled).round())[0] for shuffled in (True, False))
    assert (shuffled.verdict, ordered.verdict) == ("inconclusive", "inconclusive")
    assert "too coarse" in shuffled.summary
    assert "marks its first 25 as the real ones" in ordered.summary


def test_an_untouched_table_passes_with_its_caveats(patients, leakage):
    patients.insert(0, "Patient ID", np.arange(500))
    finding, records = leakage(patients)
    assert (finding.verdict, len(records), finding.pictures) == ("pass", 0, [])
    for words in ("No SMOTE structure was found at this precision", "no test of anonymity", "Patient ID looks like"):
        assert words in finding.summary


def test_a_balanced_table_passes_only_because_planted_smote_would_show(patients, leakage, monkeypatch):
    balanced = patients.assign(Outcome=np.arange(500) % 2)
    assert leakage(balanced)[0].verdict == "pass"
    monkeypatch.setattr(f"{ClassAudit.__module__}.would_show", lambda *_: False)
    assert leakage(balanced)[0].verdict == "inconclusive"


def test_rows_that_were_only_repeated_are_named(patients, oversample, leakage):
    finding, _ = leakage(oversample(patients, RandomOverSampler(random_state=0)))
    assert "class rare only repeats 25 distinct rows" in finding.summary


def honest_tables():
    rng = np.random.default_rng(0)
    normal, counts = rng.normal(size=(800, 4)), rng.poisson(12, (800, 3)).astype(float)
    parts = rng.poisson(1.5, (800, 4)) + np.array([1, 0, 0, 0])
    visits = np.tile(np.arange(8), 100)[:, None] * [1, 1, 0]
    return {
        "counts": counts,
        "standardised counts": (counts - counts.mean(axis=0)) / counts.std(axis=0),
        "shares of counts": parts / parts.sum(axis=1, keepdims=True),
        "mostly zeros": (np.exp(normal) * (rng.random((800, 4)) < 0.4)).round(2),
        "tied columns": np.column_stack([normal[:, :2], normal[:, :2].sum(axis=1), 1.8 * normal[:, 0] + 32]).round(2),
        "yearly visits": np.repeat(rng.uniform(20, 80, (100, 3)).round(1), 8, axis=0) + visits,
    }


@pytest.mark.parametrize("name", honest_tables())
def test_honest_rows_on_lines_raise_no_alarm(name):
    assert not search_lines(honest_tables()[name], np.random.default_rng(0))[1].is_found


def test_the_control_is_what_spares_them():
    structure = search_lines(honest_tables()["yearly visits"], np.random.default_rng(0))[1]
    assert structure.on_lines / structure.tested > 0.3


@pytest.mark.parametrize("decimals", [3, 4])
def test_a_smooth_series_lies_on_lines_and_gives_no_record(decimals, leakage):
    times = np.sort(np.random.default_rng(0).uniform(0, 20, 1000))
    series = pd.DataFrame({"a": np.sin(times), "b": np.cos(1.3 * times), "c": times, "late": times > 19})
    finding, records = leakage(series.round(decimals))
    assert (finding.verdict, len(records)) == ("inconclusive", 0)


@pytest.mark.parametrize("name", PUBLIC)
def test_no_untouched_public_table_raises_an_alarm(name, imbalanced, leakage):
    assert leakage(imbalanced(name))[0].verdict == "pass"


@pytest.mark.parametrize(("name", "published"), [("ecoli", 0.445), ("car_eval_34", 0.842), ("yeast_me2", 0.996)])
def test_public_tables_leak_as_the_paper_says(name, published, imbalanced, oversample, leakage, score):
    real = imbalanced(name)
    truth = real[real["target"] == 1]
    assert score(leakage(oversample(real))[1], truth) == (1, 1)
    precision, recall = score(leakage(oversample(real, mixed=False))[1], truth)
    assert precision == 1
    assert recall >= published - 0.03


def test_parallel_lines_at_two_decimals_are_not_taken_for_chance(imbalanced, oversample, leakage):
    assert leakage(oversample(imbalanced("car_eval_34"), mixed=False).round(2))[0].verdict == "fail"


def test_copies_of_twins_do_not_make_every_row_real(patients, oversample, leakage):
    twins = pd.concat([patients, rare(patients).head(8)], ignore_index=True)
    sampler = SMOTE(sampling_strategy={"rare": 110}, random_state=0)
    assert "picked out" not in leakage(oversample(twins, sampler, mixed=False))[0].summary
