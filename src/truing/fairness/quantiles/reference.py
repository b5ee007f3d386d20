"""The reference distribution of the quantiles: uniform on the convex hull of the stakeholders' optimal returns."""

import math

import numpy as np

from truing.core import stats
from truing.core.stats import Estimate, Interval
from truing.core.wording import count
from truing.fairness.quantiles import hulls

SAMPLES = 100_000
RESAMPLES = 2000
_THIN = 1e-6  # Rewards stored as float32 leave a flat hull about a tenth as thick as this.
_SAMPLES_PER_RESAMPLE = 2000
_STANDARD_ERRORS = 3  # How far a hull's width must stand out from the noise of the episodes.


class Reference:
    """`optima` holds, for each stakeholder's optimum, the returns of each episode: stakeholders x episodes x returns.

    Exact returns are one episode. `resolutions` are those of the problem.
    """

    def __init__(self, optima: np.ndarray, seed: int, resolutions: np.ndarray | None = None, samples: int = 0) -> None:
        self._optima, self._seed = optima, seed
        self.vertices = optima.mean(axis=1)
        self.floor, spread = self.vertices.min(axis=0), np.ptp(self.vertices, axis=0)
        size = np.abs(self.vertices).max(axis=0)
        self.tie = 1e-12 * size + 1e-10 * (spread if resolutions is None else resolutions)
        """Returns that differ by less than this are equal."""
        self.is_indifferent = spread <= self.tie
        """Whether every optimum gives the stakeholder the same."""
        fallback = size if resolutions is None else resolutions
        self.scale = np.where(self.is_indifferent, np.where(fallback > 0, fallback, 1.0), spread)
        self._distinct, points = self._project_optima()
        self.rank = points.shape[1]
        self._samples = hulls.sample_hull(points, samples or SAMPLES, np.random.default_rng(seed))
        self._sorted = np.sort((self._samples.shares @ self.vertices[self._distinct]).T)

    def __str__(self) -> str:
        hull = f"uniform on the hull of {count(len(self._distinct), 'distinct optimum', 'distinct optima')}"
        if not self.rank:
            return f"{hull}, which is a point"
        return f"{hull}, of dimension {self.rank}: {self._sorted.shape[1]:,} samples, from {self._samples.method}"

    def normalised(self, returns: np.ndarray) -> np.ndarray:
        """0 is the least that any optimum gives the stakeholder, and 1 the most."""
        return (returns - self.floor) / self.scale

    def quantiles(self, returns: np.ndarray) -> np.ndarray:
        """For each stakeholder, the share of the reference that is no better than its return."""
        pairs = zip(self._sorted, returns + self.tie, strict=True)
        return np.array([np.searchsorted(column, value, "right") for column, value in pairs]) / self._sorted.shape[1]

    def target(self, quantile: float) -> np.ndarray:
        """The least normalised returns that reach `quantile`."""
        return self.normalised(self._sorted[:, max(0, math.ceil(quantile * self._sorted.shape[1]) - 1)])

    def estimates(self, episodes: np.ndarray) -> list[Estimate]:
        """Each quantile, with the error of sampling the reference and, after rollouts, that of the episodes."""
        values = self.quantiles(episodes.mean(axis=0))
        sampled = [stats.proportion(float(value), self._samples.independent) for value in values]
        if len(episodes) == 1:
            return sampled
        pairs = zip(sampled, self._bootstrap_errors(episodes).T, strict=True)
        return [stats.bootstrap(one, errors, len(episodes)).clipped(0.0, 1.0) for one, errors in pairs]

    def _project_optima(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct optima, and their coordinates along the principal axes of their hull."""
        episodes = self.normalised(self._optima) * ~self.is_indifferent
        points = episodes.mean(axis=1)
        is_twin = np.abs(points[:, None] - points).max(axis=2) <= _THIN
        distinct = np.flatnonzero(is_twin.argmax(axis=1) == np.arange(len(points)))
        episodes = episodes[distinct] - episodes[distinct].mean(axis=0)
        left, widths, right = np.linalg.svd(episodes.mean(axis=1), full_matrices=False)
        # Noise gives a flat hull a thickness, and a thin simplex is weighted quite unlike a flat one.
        noise = np.einsum("pk,pen,kn->ek", left, episodes, right, optimize=True).std(axis=0)
        return distinct, left[:, widths > np.maximum(_THIN, _STANDARD_ERRORS * noise / math.sqrt(episodes.shape[1]))]

    def _bootstrap_errors(self, episodes: np.ndarray) -> np.ndarray:
        """A bootstrap over episodes. They share their seeds with the optima's, so the hull is resampled with them."""
        size = len(episodes)
        shares = self._samples.shares[:_SAMPLES_PER_RESAMPLE].toarray()
        optima = self._optima[self._distinct]

        def quantiles(weights: np.ndarray) -> np.ndarray:
            return (shares @ (weights @ optima) <= weights @ episodes + self.tie).mean(axis=0)

        resamples = stats.resample_counts(size, RESAMPLES, np.random.default_rng([self._seed, 1]))
        return np.array([quantiles(counts / size) for counts in resamples]) - quantiles(np.full(size, 1 / size))


def lowest(estimates: list[Estimate]) -> Estimate:
    """The minimum of several estimates. Any may be low by chance, so the upper end has a Bonferroni correction."""

    def bounds(confidence: float, n: int) -> Interval:
        strict = 1 - (1 - confidence) / len(estimates)
        lows = ((one.interval(confidence, n) or (0.0, 1.0))[0] for one in estimates)
        return min(lows), min((one.interval(strict, n) or (0.0, 1.0))[1] for one in estimates)

    return Estimate(min(one.value for one in estimates), estimates[0].n, bounds)
