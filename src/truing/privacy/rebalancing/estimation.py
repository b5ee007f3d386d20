"""From noisy counts to estimates. This is post-processing: it sees no real row, and costs no privacy."""

import numpy as np

_EFFECTS = np.array([0.05, 0.15, 0.3, 0.6, 1.2, 3.0])  # How far a table may be from its prior, in relative terms.
_WORTH_A_CELL, _STANDS_ALONE = 0.5, 4.0  # In standard deviations of the noise.
_TINY = 1e-9


def normalise(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(axis=-1, keepdims=True)


def project(noisy: np.ndarray, total: float) -> np.ndarray:
    """The nearest counts that are not negative and stay within `total`. Merely clipping would inflate empty cells."""
    ordered = np.sort(noisy, axis=None)[::-1]
    excess = np.max((np.cumsum(ordered) - total) / np.arange(1, noisy.size + 1), initial=0)
    return np.maximum(noisy - excess, 0) + _TINY


def without_stray_tails(noisy: np.ndarray, noise: float) -> np.ndarray:
    """Keeps the run of cells that holds the most beyond the noise, and any other cell that noise cannot explain.

    Public bounds are wide, and the noise in their empty ends would otherwise become impossible values.
    """
    sums = np.concatenate([[0], np.cumsum(noisy - _WORTH_A_CELL * noise)])
    end = 1 + int(np.argmax(sums[1:] - np.minimum.accumulate(sums[:-1])))
    start, cells = int(np.argmin(sums[:end])), np.arange(len(noisy))
    return np.where(((start <= cells) & (cells < end)) | (noisy > _STANDS_ALONE * noise), noisy, 0)


def shrink(noisy: np.ndarray, prior: np.ndarray, noise: float) -> np.ndarray:
    """Empirical Bayes: each count moves towards the prior's, as far as noise explains the whole table's departure."""
    spreads = _EFFECTS.reshape(-1, *[1] * prior.ndim) ** 2 * prior * (prior + prior.mean())
    variances = spreads + noise**2
    fits = -((noisy - prior) ** 2 / variances + np.log(variances)).reshape(len(_EFFECTS), -1).sum(axis=1) / 2
    kept = np.tensordot(normalise(np.exp(fits - fits.max())), spreads / variances, axes=1)
    return np.maximum(prior + kept * (noisy - prior), (1 - kept) * prior / 4) + _TINY
