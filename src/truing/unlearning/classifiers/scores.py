"""The standard metrics of classifier unlearning (UA, RA, TA, MIA efficacy), and their tolerances."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy import special
from sklearn.svm import SVC

METRIC_NAMES = ("unlearning_accuracy", "retain_accuracy", "test_accuracy", "mia_efficacy")

# A sound model must pass, so a limit lies this many standard errors from its control: one false alarm in a hundred.
_STANDARD_ERRORS = 2.58
_MIN_ALLOWANCE = 0.05
_MAX_ATTACK_ROWS = 2000  # The attack's training time grows with the square of this.


@dataclass(frozen=True)
class RowScores:
    """A model's results on one split, with one entry for each row."""

    ids: list[str]
    classes: np.ndarray
    right: np.ndarray
    odds: np.ndarray
    """The log-odds of the true class. Unlike a probability, they still rank rows that are nearly certain."""
    removed_odds: np.ndarray
    """The log-odds of the removed classes together."""

    def __len__(self) -> int:
        return len(self.ids)

    def by_class(self) -> dict[int, np.ndarray]:
        return {int(at): self.right[self.classes == at] for at in np.unique(self.classes)}


@dataclass(frozen=True)
class SplitScores:
    """One model's results on every split."""

    forget: RowScores
    retain: RowScores
    test: RowScores
    """Without the rows of a removed class or group."""
    unseen: RowScores
    """The test rows of the removed class or group."""
    alike: RowScores
    """The test rows with which the forget rows are compared."""

    def outcomes(self) -> dict[str, np.ndarray]:
        """Per-row values of those of the four standard metrics that these splits allow."""
        attacked = membership_attack(self.forget, self.retain, self.test) if self.retain and self.test else np.zeros(0)
        parts = (1 - self.forget.right, self.retain.right, self.test.right, attacked)
        return {name: part for name, part in zip(METRIC_NAMES, parts, strict=True) if len(part)}


def membership_attack(forget: RowScores, members: RowScores, unseen: RowScores) -> np.ndarray:
    """Whether the confidence attack of Jia et al. (arXiv 2304.04934) takes each forget row for a non-member."""
    size = min(len(members), len(unseen), _MAX_ATTACK_ROWS)
    known = special.expit(np.concatenate([members.odds[:size], unseen.odds[:size]]))
    attack = SVC(C=3, gamma="auto").fit(known[:, None], np.repeat([False, True], size))
    return attack.predict(special.expit(forget.odds)[:, None])


def class_weights(classes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Weights that give `others` the mix of classes of the first rows. They are zero for a class that those lack."""
    size = max(classes.max(), others.max(initial=0)) + 1
    wanted, found = (np.bincount(side, minlength=size) for side in (classes, others))
    return (wanted / np.maximum(found, 1))[others]


def expected_accuracy(classes: np.ndarray, unseen: np.ndarray, right: np.ndarray, removed: Collection[int]) -> float:
    """A retrained model's expected accuracy on these classes, estimated from the unseen rows of each."""
    by_class = {at: right[unseen == at].mean() for at in set(unseen)} | dict.fromkeys(removed, 0.0)
    return float(np.mean([by_class.get(at, right.mean()) for at in classes]))


def effective_size(weights: np.ndarray) -> float:
    """Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0


def rate_allowance(rate: float, size: float, other_size: float) -> float:
    """The tolerance for the difference between two samples of one rate."""
    rate = (rate * other_size + 1) / (other_size + 2)  # A rate of 0 in few rows may well be more in others.
    return max(_MIN_ALLOWANCE, _STANDARD_ERRORS * math.sqrt(rate * (1 - rate) * (1 / size + 1 / other_size)))


def auc_allowance(size: float, other_size: float) -> float:
    """The tolerance around 0.5 for the AUC of two samples of one distribution."""
    return max(_MIN_ALLOWANCE, _STANDARD_ERRORS * math.sqrt((size + other_size + 1) / (12 * size * other_size)))
