"""Class weights and decision thresholds: the gain that SMOTE is used for, with no new rows."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator
from sklearn.metrics import precision_recall_curve
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.utils.class_weight import compute_class_weight

from truing.core import progress
from truing.core.errors import InputError
from truing.core.files import write_text
from truing.core.findings import Artefact, Record
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability, Work
from truing.core.wording import count, listed, number
from truing.data.stored import read_stored
from truing.data.tables.cells import as_text, cell_text
from truing.privacy.rebalancing.classifier import class_probabilities
from truing.privacy.rebalancing.settings import WeightsFile
from truing.privacy.rebalancing.split import Split

_FILE = "weights.json"
_FOLDS = 5
_SMALLEST_THRESHOLD = 1e-12
_USE = "for training, not for release"


class ClassWeights(Record):
    """What `truing.load` gives for the folder of `--method weights`. Classes are named as text, the largest first."""

    name: ClassVar[str] = _FILE
    kind: ClassVar[str] = "class weights"
    capabilities: ClassVar[frozenset[Capability]] = frozenset()

    format: Literal[1] = 1
    use: str = _USE
    label: str
    weights: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]]
    thresholds: dict[str, Annotated[float, Field(gt=0, le=1)]]
    """For each rare class, the probability from which to predict it."""

    @model_validator(mode="after")
    def _covers_the_rare_classes(self) -> Self:
        if not self.thresholds or len(set(self.weights) ^ set(self.thresholds)) != 1:
            raise ValueError("every class but one needs a threshold")
        return self

    def sample_weight(self, labels: Iterable[Any]) -> np.ndarray:
        """One weight for each label, as scikit-learn's `fit` takes them."""
        names = as_text(pd.Series(list(labels)))
        self._refuse_unknown(names)
        return names.map(self.weights).to_numpy(dtype=float)

    def predict(self, probabilities: Any, classes: Iterable[Any]) -> np.ndarray:
        """For each row, the rare class that passes its threshold by the widest ratio, or else the largest class."""
        given, scores = list(classes), np.asarray(probabilities, dtype=float)
        names = [cell_text(name) for name in given]
        self._refuse_unknown(names)
        if scores.shape[1:] != (len(self.weights),) or set(names) != set(self.weights):
            raise InputError(f"Give one column of probabilities for each of the classes {listed(list(self.weights))}.")
        ratios = [
            column / self.thresholds[name] if name in self.thresholds else np.full(len(scores), np.nextafter(1, 0))
            for name, column in zip(names, scores.T, strict=True)
        ]
        return np.asarray(given)[np.argmax(ratios, axis=0)]

    def fingerprint(self) -> str:
        return fingerprint(self.model_dump())

    def describe(self) -> dict[str, Any]:
        return self.model_dump()

    def seconds(self, work: Work) -> float:
        return 0.0

    def release(self) -> None: ...

    def _refuse_unknown(self, names: Iterable[str]) -> None:
        if unknown := sorted(set(names) - set(self.weights)):
            raise InputError(f"There is no weight for the class {unknown[0]!r}, only for {listed(list(self.weights))}.")


def write_weights(split: Split, staging: Path) -> Artefact:
    classes, labels = split.classes, split.training["class"].to_numpy(dtype=object)
    balanced = compute_class_weight("balanced", classes=np.array(classes, dtype=object), y=labels)
    weights = dict(zip(classes, map(float, balanced), strict=True))
    scores = _cross_validated(split, weights)
    thresholds = {name: _best_threshold(labels == name, scores[name]) for name in classes[1:]}
    write_text(staging / _FILE, ClassWeights(label=split.label, weights=weights, thresholds=thresholds).as_json())
    parts = [
        f"weigh the class {name} by {number(weight)}"
        + (f" and predict it from a probability of {number(thresholds[name])}" if name in thresholds else "")
        for name, weight in weights.items()
    ]
    return Artefact(
        path=_FILE,
        loader=WeightsFile.name,
        summary=f"These weights are {_USE}: they protect nobody, and the table stays as private as it was. "
        f"Going by {count(len(labels), 'row')}, {'; '.join(parts)}. To publish rows, use --method dp.",
        details={"releasable": False, "weights": weights, "thresholds": thresholds},
    )


def saved_weights(_: WeightsFile, path: Path) -> ClassWeights:
    return read_stored(path, ClassWeights)


def _cross_validated(split: Split, weights: dict[str, float]) -> pd.DataFrame:
    """Each training row's probabilities, from a classifier that saw neither the row nor its person."""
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
        for fold, (_, asked) in enumerate(StratifiedGroupKFold(_FOLDS).split(rows, rows["class"], rows["person"])):
            folds[asked] = fold
    parts = [
        class_probabilities(split, cells[folds != fold], cells[folds == fold], weights)
        for fold in progress.track(range(_FOLDS), "Tuning the threshold")
    ]
    return pd.concat(parts).loc[rows.index]


def _best_threshold(is_member: np.ndarray, scores: pd.Series) -> float:
    """The cut with the best F1, halfway down to the next score, since any cut between the two does as well."""
    precision, recall, cuts = precision_recall_curve(is_member, scores)
    best = int(np.argmax((precision * recall / np.maximum(precision + recall, _SMALLEST_THRESHOLD))[:-1]))
    return max(float(cuts[max(0, best - 1)] + cuts[best]) / 2, _SMALLEST_THRESHOLD)
