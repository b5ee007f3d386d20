"""Class weights and decision thresholds: the gain that SMOTE is used for, with no new rows."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_curve
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.utils.class_weight import compute_class_weight

from truing.core import progress
from truing.core.errors import InputError
from truing.core.files import write_text
from truing.core.findings import Artefact
from truing.core.wording import count, number
from truing.privacy.rebalancing.artefact import USE, WEIGHTS_FILE, ClassWeights
from truing.privacy.rebalancing.classifier import class_probabilities
from truing.privacy.rebalancing.settings import WeightsFile
from truing.privacy.rebalancing.split import Split

_FOLDS = 5
_MIN_THRESHOLD = 1e-12


def write_weights(split: Split, staging: Path) -> Artefact:
    classes, labels = split.classes, split.training["class"].to_numpy(dtype=object)
    balanced = compute_class_weight("balanced", classes=np.array(classes, dtype=object), y=labels)
    weights = dict(zip(classes, map(float, balanced), strict=True))
    scores = _cross_val_predict(split, weights)
    thresholds = {name: _best_threshold(labels == name, scores[name]) for name in classes[1:]}
    saved = ClassWeights(label=split.label, weights=weights, thresholds=thresholds)
    write_text(staging / WEIGHTS_FILE, saved.as_json())
    parts = [
        f"weigh the class {name} by {number(weight)}"
        + (f" and predict it from a probability of {number(thresholds[name])}" if name in thresholds else "")
        for name, weight in weights.items()
    ]
    return Artefact(
        path=WEIGHTS_FILE,
        loader=WeightsFile.name,
        summary=f"These weights are {USE}: they protect nobody, and the table stays as private as it was. "
        f"Going by {count(len(labels), 'row')}, {'; '.join(parts)}. To publish rows, use --method dp.",
        details={"releasable": False, "weights": weights, "thresholds": thresholds},
    )


def _cross_val_predict(split: Split, weights: dict[str, float]) -> pd.DataFrame:
    """Out-of-fold probabilities for each training row, with all of a person's rows in one fold."""
    rows, cells = split.training, split.cells(split.training)
    if (fewest := rows.groupby("class")["person"].nunique().min()) < _FOLDS:
        raise InputError(
            f"{split.table.name}: one class has only {count(fewest, 'person', 'people')} to learn from, and tuning a "
            f"threshold takes {_FOLDS}. Add more, or check --person-id."
        )
    # Dealing groups out evenly is slow, and people of one row each need only take turns.
    if rows["person"].is_unique:
        folds = rows.groupby("class").cumcount().to_numpy() % _FOLDS
    else:
        folds = np.zeros(len(rows), dtype=int)
        for fold, (_, test) in enumerate(StratifiedGroupKFold(_FOLDS).split(rows, rows["class"], rows["person"])):
            folds[test] = fold
    parts = [
        class_probabilities(split, cells[folds != fold], cells[folds == fold], weights)
        for fold in progress.track(range(_FOLDS), "Tuning the threshold")
    ]
    return pd.concat(parts).loc[rows.index]


def _best_threshold(is_member: np.ndarray, scores: pd.Series) -> float:
    """The threshold with the best F1, halfway down to the next score, since any between the two does as well."""
    precision, recall, cuts = precision_recall_curve(is_member, scores)
    best = int(np.argmax((precision * recall / np.maximum(precision + recall, _MIN_THRESHOLD))[:-1]))
    return max(float(cuts[max(0, best - 1)] + cuts[best]) / 2, _MIN_THRESHOLD)
