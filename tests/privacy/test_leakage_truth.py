import numpy as np
import pytest
from imblearn.over_sampling import SMOTE

import truing
from truing.privacy.leakage import membership
from truing.privacy.leakage.membership import ShadowModels

SHADOWED = {"synthetic_membership_auc", "classifier_membership_auc"}


@pytest.fixture(autouse=True)
def _few_shadow_classifiers(monkeypatch):
    monkeypatch.setattr(membership, "SHADOW_CLASSIFIERS", 4)


def non_members(patients):
    """Other people from the same population: its columns are independent, so shuffling each makes new ones."""
    rng = np.random.default_rng(5)
    rows = patients.iloc[:, :-1].apply(lambda column: rng.permutation(column.to_numpy()))
    return rows.assign(Outcome=rng.permutation(patients["Outcome"].to_numpy()))


def test_the_attacks_see_what_the_baseline_metrics_miss(patients, oversample, leakage):
    finding, _ = leakage(oversample(patients, mixed=False), real=patients, limit=2)
    metrics = finding.metrics
    assert (metrics["precision"].value, metrics["recall"].value, metrics["precision"].control) == (1, 1, 0)
    assert metrics["interpolated_rows"].value == 1
    assert metrics["release_membership"].low > 0.5
    assert metrics["synthetic_membership_auc"].value > 0.9
    assert metrics["classifier_membership_auc"].n == 2
    assert metrics["copied_rows"].value == 0
    assert metrics["naive_recall"].value < 0.2
    assert metrics["closest_record_distance"].value > 0.1
    assert metrics["linkability"].value > metrics["linkability"].control
    assert "25 confirmed, of 25 distinct true rows" in finding.summary


def test_membership_is_about_the_release_that_was_given(patients, leakage):
    patients["Outcome"] = np.where(patients.index % 5 < 2, "rare", "common")
    fresh, itself = (leakage(release, real=patients)[0] for release in (non_members(patients), patients))
    assert (fresh.verdict, itself.verdict) == ("pass", "pass")
    assert fresh.metrics["release_membership"].low < 0.5 < fresh.metrics["release_membership"].high
    assert itself.metrics["release_membership"].value > 0.98
    assert (fresh.metrics["copied_rows"].value, itself.metrics["copied_rows"].value) == (0, 1)
    assert "a copy of 200 of the 200 true rows" in itself.summary
    assert fresh.metrics["recall"].value == 0
    assert not SHADOWED & fresh.metrics.keys()


def test_true_rows_show_interpolation_too_sparse_for_lines(patients, oversample, leakage):
    release = oversample(patients, SMOTE(sampling_strategy={"rare": 45}, random_state=0), mixed=False)
    assert leakage(release)[0].verdict == "pass"
    finding, _ = leakage(release, real=patients)
    assert finding.verdict == "inconclusive"
    assert "100% of the new rows lie between two true ones" in finding.summary


def test_the_wrong_true_rows_cannot_clear_a_release(patients, oversample, leakage):
    finding, _ = leakage(oversample(patients), real=non_members(patients), limit=1)
    assert finding.verdict == "fail"
    assert finding.metrics["precision"].value == 0
    assert any("Check that --real" in advice for advice in finding.advice)


def test_shadow_runs_cannot_tell_a_row_that_has_many_twins():
    rng = np.random.default_rng(0)
    crowd = np.concatenate([rng.normal(size=(30, 3)), np.zeros((170, 3))])
    shadows = ShadowModels("rare", crowd, crowd[:0], ratio=2, targets=1, seed=0)
    twin, outlier = (membership.Target("t", index) for index in (199, np.abs(crowd).max(axis=1).argmax()))
    assert shadows.attack_output(twin)["auc"] < 0.7 < shadows.attack_output(outlier)["auc"]


def test_true_rows_of_another_table_are_refused(patients, leakage):
    with pytest.raises(truing.InputError, match="none of the numeric columns"):
        leakage(patients, real=patients.rename(columns=lambda name: name if name == "Outcome" else f"{name}_2"))
    with pytest.raises(truing.InputError, match="has the classes 0 and 1, and DataFrame has common and rare"):
        leakage(patients, real=patients.assign(Outcome=patients.index % 2))


def test_a_limit_turns_a_measure_into_a_gate(patients, leakage):
    config = {"checks": {"smote-leakage": {"limits": {"copied_rows": {"max": 0.1}}}}}
    assert leakage(patients, real=patients, config=config)[0].verdict == "fail"
