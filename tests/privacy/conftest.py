import runpy
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from imblearn.over_sampling import SMOTE

import truing


@pytest.fixture(scope="session")
def reference():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("reference_attacks.py"))))


@pytest.fixture(scope="session")
def imbalanced(public_data):
    """One of the eight public tables."""
    return lambda name: pd.read_csv(public_data(f"imbalanced/{name}.csv"))


@pytest.fixture
def patients():
    """500 made-up people in columns of unlike scales. Every twentieth has the rare outcome."""
    rng, size = np.random.default_rng(0), 500
    return pd.DataFrame(
        {
            "income": rng.lognormal(10.5, 0.6, size).round(2),
            "weight": rng.normal(78, 12, size).round(1),
            "glucose": rng.normal(5.5, 1, size).round(2),
            "protein": rng.lognormal(0, 0.5, size).round(3),
            "Outcome": np.where(np.arange(size) % 20 == 7, "rare", "common"),
        }
    )


@pytest.fixture(scope="session")
def oversample():
    """A release as imbalanced-learn makes it. Unless `mixed`, the real rows of the classes that grew are left out."""

    def oversample(real, sampler=None, *, mixed=True, shuffled=True):
        label = real.columns[-1]
        rows, labels = (sampler or SMOTE(random_state=0)).fit_resample(real.drop(columns=label), real[label])
        release = rows.assign(**{label: labels})
        if not mixed:
            release = release.drop(real.index[real[label].isin(labels[len(real) :])])
        return (release.sample(frac=1, random_state=0) if shuffled else release).reset_index(drop=True)

    return oversample


@pytest.fixture
def leakage(tmp_path):
    """Runs the check on a table whose last column is its label. Gives the finding and the saved records."""
    runs = count()

    def leakage(release, **options):
        folder = tmp_path / f"leakage-{next(runs)}"
        options = {"label": release.columns[-1], "save_records": folder.with_suffix(".csv")} | options
        report = truing.check("smote-leakage", release, out=folder, quiet=True, **options)
        return report.findings[0], pd.read_csv(options["save_records"])

    return leakage


@pytest.fixture(scope="session")
def score():
    """Precision and recall of saved records. A value may be off by `within` of its column's standard deviation."""

    def score(records, truth, within=1e-6):
        truth = truth.select_dtypes("number").drop_duplicates()
        errors = np.abs(records[truth.columns].to_numpy(float)[:, None] - truth.to_numpy())
        right = (errors <= within * truth.std().to_numpy() + 1e-9).all(axis=2).any(axis=0).sum()
        return right / max(1, len(records)), right / len(truth)

    return score
