"""What `rebalance` writes, as `truing.load` gives it back: class weights, or a table."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator

from truing.core.errors import InputError
from truing.core.findings import Record
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability, Work
from truing.core.wording import listed
from truing.data.stored import read_stored
from truing.data.tables import Table, read_table
from truing.data.tables.cells import as_text, cell_text
from truing.privacy.rebalancing.settings import TableFile, WeightsFile

WEIGHTS_FILE = "weights.json"
USE = "for training, not for release"


class ClassWeights(Record):
    """What `truing.load` gives for the folder of `--method weights`. Classes are named as text, the largest first."""

    name: ClassVar[str] = WEIGHTS_FILE
    kind: ClassVar[str] = "class weights"
    capabilities: ClassVar[frozenset[Capability]] = frozenset()

    format: Literal[1] = 1
    use: str = USE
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


def load_weights(_: WeightsFile, path: Path) -> ClassWeights:
    return read_stored(path, ClassWeights)


def load_table(_: TableFile, path: Path) -> Table:
    return read_table(path)
