"""`smote-leakage` accuses no innocent table, and sees through slight noise and imputed cells."""

import numpy as np
import pandas as pd


def coarse(seed, size):
    """So few and such coarse columns that most rows lie between some two others."""
    rng = np.random.default_rng(seed)
    cells = pd.DataFrame(rng.normal(size=(size, 3)) * [1.2, 1.5, 8], columns=["temp", "crea", "age"]).round(1)
    return cells.assign(outcome=np.where(rng.random(size) < 0.15, "ill", "well"))


def test_rows_that_chance_puts_between_true_ones_are_no_sign_of_smote(leakage):
    finding, _ = leakage(coarse(1, 3000), real=coarse(0, 1500))
    assert finding.metrics["interpolated_rows"].low > 0.5
    assert finding.verdict == "pass"


def test_slight_noise_hides_no_record(leakage, oversample, patients):
    release = oversample(patients.assign(income=patients.income / 1e4))
    numbers = release.columns[:-1]
    release[numbers] += np.random.default_rng(0).normal(size=(len(release), 4)) * 1e-3 * release[numbers].std().values
    finding, records = leakage(release)
    assert finding.verdict == "fail"
    assert 20 <= len(records) <= 30


def test_a_record_with_an_imputed_cell_is_still_the_true_one(leakage, oversample, patients):
    real = patients.assign(glucose=patients.glucose.mask(np.arange(500) % 3 == 0))
    finding, _ = leakage(oversample(real.fillna({"glucose": 5.0})), real=real, limit=1)
    assert [finding.metrics[name].value for name in ("precision", "recall", "copied_rows")] == [1, 1, 1]
