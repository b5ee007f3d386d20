"""The paper's two membership inference attacks, with shadow runs of SMOTE with and without a target row."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier

from truing.core import progress
from truing.core.evidence import Row
from truing.core.fingerprints import derive_seed
from truing.privacy.leakage.precision import Floats
from truing.privacy.leakage.smote import NEIGHBOURS, Smote, local_subset

MIN_REAL_ROWS = 2 * (NEIGHBOURS + 1)
_MAX_REAL_ROWS = 400
_MAX_NEW_ROWS = 12_000
_TRAINING_RUNS, _TEST_RUNS = 60, 40
SHADOW_CLASSIFIERS = 24
_EPOCHS = 25
_MAX_HIDDEN_SIZE = 64


@dataclass(frozen=True)
class Target:
    id: str
    index: int


class ShadowModels:
    """Shadow runs for one class. A class too large for them is cut down to a neighbourhood, at the same ratio."""

    def __init__(self, name: str, real: Floats, rest: Floats, ratio: float, targets: int, seed: int) -> None:
        self._seed = derive_seed(seed, name)
        rng = self._rng("targets")
        size = max(MIN_REAL_ROWS, min(_MAX_REAL_ROWS, int(_MAX_NEW_ROWS / max(ratio, 1))))
        kept = local_subset(real, size, rng)
        self._real = real[kept]
        self._rest = rng.permutation(rest)[: min(_MAX_NEW_ROWS, len(rest) * len(kept) // len(real))]
        self._new = int(np.clip(round(ratio * len(kept)), 2, _MAX_NEW_ROWS))
        chosen = rng.permutation(len(kept))[: min(targets, len(kept) // 2)]
        self.targets = [Target(f"{name}/{place}", int(index)) for place, index in enumerate(chosen)]

    def attack_output(self, target: Target) -> Row:
        """A forest learns from summaries of SMOTE's output whether the target was among its input."""
        without = self._summaries(np.delete(self._real, target.index, axis=0), target.id)
        runs = np.stack([without, self._member_summaries], axis=1).reshape(2 * len(without), -1)
        is_member, split = np.arange(len(runs)) % 2, 2 * _TRAINING_RUNS
        forest = RandomForestClassifier(random_state=self._rng(target.id, "forest").integers(2**32))
        scores = forest.fit(runs[:split], is_member[:split]).predict_proba(runs[split:])[:, 1]
        return {"auc": float(roc_auc_score(is_member[split:], scores))}

    def attack_classifiers(self, targets: list[Target]) -> list[Row]:
        """A classifier is more confident on its training rows. The control trains the same networks without SMOTE.

        Each target is left out of a random half of the networks, so that all targets share them.
        """
        if not len(self._rest):
            return [{"auc": None} for _ in targets]
        indices = np.array([target.index for target in self.targets])
        is_member = self._rng("halves").permuted(np.tile(np.arange(SHADOW_CLASSIFIERS) % 2, (len(indices), 1)), axis=1)
        scores = np.empty((2, *is_member.shape))
        for run in progress.track(range(SHADOW_CLASSIFIERS), "shadow classifiers"):
            real = np.delete(self._real, indices[is_member[:, run] == 0], axis=0)
            augmented = np.concatenate([real, Smote(real).sample(self._new, self._rng("classifier", run))])
            scores[:, :, run] = [self._confidence(rows, self._real[indices], run) for rows in (augmented, real)]
        results = {
            target: {"auc": float(roc_auc_score(members, after)), "plain": float(roc_auc_score(members, plain))}
            for target, members, after, plain in zip(self.targets, is_member, *scores, strict=True)
        }
        return [results[target] for target in targets]

    @cached_property
    def _member_summaries(self) -> Floats:
        return self._summaries(self._real, "everyone")

    def _summaries(self, real: Floats, key: str) -> Floats:
        smote, rng = Smote(real), self._rng(key)
        return np.array([_summary(smote.sample(self._new, rng)) for _ in range(_TRAINING_RUNS + _TEST_RUNS)])

    def _confidence(self, rare: Floats, targets: Floats, run: int) -> Floats:
        rows = np.concatenate([rare, self._rest])
        width, seed = min(_MAX_HIDDEN_SIZE, rows.shape[1]), self._rng("network", run).integers(2**32)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # The number of epochs is the paper's.
            network = MLPClassifier((width, width), max_iter=_EPOCHS, random_state=seed)
            network.fit(rows, np.arange(len(rows)) < len(rare))
        return network.predict_proba(targets)[:, 1]

    def _rng(self, *keys: object) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self._seed, *keys))


def _summary(rows: Floats) -> Floats:
    """Each column's least value, quartiles, greatest value and mean, and the covariances."""
    quantiles = np.sort(rows.T, axis=1)[:, np.linspace(0, len(rows) - 1, 5).astype(int)]
    covariances = np.atleast_2d(np.cov(rows.T))[np.tril_indices(rows.shape[1])]
    return np.concatenate([quantiles.ravel(), rows.mean(axis=0), covariances])
