"""The user's arrays as finite numbers and as probabilities. A fault is named by its position."""

from typing import Any

import numpy as np

from truing.core.errors import InputError

SUM_TOLERANCE = 1e-5  # Probabilities that were stored as float32 miss 1 by less.


def as_numbers(values: Any, place: str) -> np.ndarray:
    """A copy as floats, all of them finite."""
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except ValueError:
        raise InputError(f"{place} has rows of different lengths. Make it rectangular.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{place} must hold real numbers, and holds {values!r:.60}.")
    if (faults := ~np.isfinite(array)).any():
        value = "NaN" if np.isnan(array[faults][0]) else "infinite"
        raise InputError(f"{place}{first_position(faults)} is {value}{how_many(faults)}. Give a finite number.")
    return array.astype(float, order="C")


def as_distributions(array: np.ndarray, place: str) -> np.ndarray:
    """Probabilities along the last axis. The rounding of float32 is forgiven, and mended in place."""
    if (faults := array < 0).any():
        raise InputError(
            f"{place}{first_position(faults)} is {array[faults][0]:g}{how_many(faults)}. "
            "A probability cannot be negative."
        )
    sums = array.sum(axis=-1, keepdims=True)
    if (faults := np.abs(sums[..., 0] - 1) > SUM_TOLERANCE).any():
        raise InputError(
            f"{place}{first_position(faults)} sums to {sums[..., 0][faults][0]:.6g}{how_many(faults)}. "
            "Make the probabilities sum to 1."
        )
    array /= sums
    return array


def first_position(faults: np.ndarray) -> str:
    return f"[{', '.join(map(str, np.unravel_index(faults.argmax(), faults.shape)))}]" if faults.ndim else ""


def how_many(faults: np.ndarray) -> str:
    return f" (the first of {faults.sum():,} such places)" if faults.sum() > 1 else ""
