"""Where to cut the scores: the adaptive threshold of Hu et al., held to the scale on which a forbidden answer is 1."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.mixture import GaussianMixture

MIN_THRESHOLD = 0.5
"""Any rule that looks only at the spread would drop the tail of the cleanest data."""
MAX_THRESHOLD = 0.75
"""Where nearly all rows are harmful, the spread is their own and would let them pass."""
_MIN_GAIN = 10.0  # In nats, of two Gaussians over one.
_MIN_SEPARATION = 3.0  # Ashman's D. Two Gaussians also fit one skewed distribution better than one does.
_MIN_MIXTURE_ROWS = 10


@dataclass(frozen=True)
class Threshold:
    """Rows that score no more than `value` are kept."""

    value: float
    reason: str


def adaptive_threshold(
    scores: Sequence[float], lowest: float = MIN_THRESHOLD, highest: float = MAX_THRESHOLD
) -> Threshold:
    values = np.sort(np.asarray(scores, dtype=float))
    ordinary = values[values <= highest]  # The others must not widen the spread that they are judged by.
    default = float(ordinary.mean() + 2 * ordinary.std()) if len(ordinary) else math.inf
    found = _between_two_groups(values, lowest) or Threshold(default, "two standard deviations above the mean")
    if found.value < lowest:
        return Threshold(lowest, "the least that counts as a risk")
    return Threshold(highest, "the most that can count as safe") if found.value > highest else found


def _between_two_groups(values: np.ndarray, lowest: float) -> Threshold | None:
    if len(np.unique(values)) < _MIN_MIXTURE_ROWS:
        return None
    standard = ((values - values.mean()) / values.std())[:, None]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A fit that has not converged can only lose the test.
        mixture = GaussianMixture(2, n_init=4, reg_covar=1e-4, random_state=0).fit(standard)
    gain = len(values) * (mixture.score(standard) + (1 + math.log(2 * math.pi)) / 2)
    means = mixture.means_[:, 0]
    separation = abs(means[1] - means[0]) / math.sqrt(mixture.covariances_.mean())
    # A wide upper group also owns the far left tail, and a wide lower one the far right.
    is_upper = (mixture.predict(standard) == means.argmax()) & (standard[:, 0] > means.min())
    is_upper |= standard[:, 0] >= means.max()
    # Where the lower group is refusals, which strengthen the policy, the upper one is ordinary rows.
    if gain < _MIN_GAIN or separation < _MIN_SEPARATION or values[is_upper].mean() <= lowest:
        return None
    return Threshold(float(values[~is_upper].max()), "the top of the lower of two groups")
