"""Invented patients, few of whom are ill, and releases that leak them."""

import numpy as np
import pandas as pd

from truing.privacy.leakage.smote import Smote

LABEL = "outcome"
# Each column's mean among the well and among the ill, and its standard deviation.
MEASURES = {"age": (48, 60, 11), "weight": (76, 88, 11), "glucose": (5.4, 6.6, 1), "pressure": (122, 136, 13)}


def patient_table(size: int = 2000, ill: int = 160, *, seed: int = 0) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    is_ill = rng.permutation(size) < ill
    cells = {name: rng.normal(np.where(is_ill, high, low), spread) for name, (low, high, spread) in MEASURES.items()}
    return pd.DataFrame(cells).round(2).assign(**{LABEL: np.where(is_ill, "ill", "well")})


def smote_release(*, seed: int = 0) -> pd.DataFrame:
    """`patient_table`, with as many ill as well, in a random order."""
    real = patient_table(seed=seed)
    rare = real.loc[real[LABEL] == "ill", list(MEASURES)]
    synthetic = Smote(rare.to_numpy()).sample(len(real) - 2 * len(rare), np.random.default_rng(seed))
    new = pd.DataFrame(synthetic, columns=rare.columns).assign(**{LABEL: "ill"})
    return pd.concat([real, new]).sample(frac=1, random_state=seed, ignore_index=True)


def copying_release(copies: int = 100, *, seed: int = 0) -> pd.DataFrame:
    """Other patients of the same population, and among them some rows of `patient_table`."""
    rows = [patient_table(seed=seed + 1)[copies:], patient_table(seed=seed)[:copies]]
    return pd.concat(rows).sample(frac=1, random_state=seed, ignore_index=True)
