"""How finely a column was written, worked out from its values."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_MAX_DIGITS = 13  # A float64 with more has not been rounded, as far as its own arithmetic can show.
_FLOAT32_DIGITS = 8  # Any number of fewer digits is the shortest name of some float32.
_VALUES_READ, _VALUES_PRINTED = 1_000, 60
# Arithmetic adds to the rounding of the result: the difference, the product and perhaps a scaler, there and back.
_FLOAT32_STEP = 2 * float(np.finfo(np.float32).eps)
_FLOAT64_STEP = 16 * float(np.finfo(np.float64).eps)
# imbalanced-learn casts new rows back to integers by truncation, which errs by up to one and to one side.
_TRUNCATION_STEP = 1.5


@dataclass(frozen=True)
class Precision:
    step: float
    """The width of the range of numbers that one written value may stand for."""
    decimals: int | None = None
    digits: int | None = None
    is_float32: bool = False
    is_noisy: bool = False
    """Whether the step is wider than the digits show, as when values were rounded and then scaled."""

    @classmethod
    def of(cls, column: NDArray[Any]) -> Self:
        values = np.unique(column[np.isfinite(column) & (column != 0)]).astype(float)
        largest = float(np.abs(values).max(initial=0))
        if largest < 2**53 and (values == np.trunc(values)).all() and not _is_wide_float32(values):
            return cls(_TRUNCATION_STEP, decimals=0)
        values = values[:: 1 + len(values) // _VALUES_READ]
        exponents = np.floor(np.log10(np.abs(values)) + 1e-14).astype(int)
        digits = _significant_digits(values, exponents)
        places, most = digits - exponents - 1, int(digits.max())
        if most >= _FLOAT32_DIGITS and _is_float32(values) and 10.0 ** -places.max() < largest * _FLOAT32_STEP:
            return cls(largest * _FLOAT32_STEP, is_float32=True)
        if most > _MAX_DIGITS:
            return cls(largest * _FLOAT64_STEP)
        # With a fixed number of digits the largest values are the coarsest. With fixed decimals all are alike.
        coarsest = int(places[digits == most].min())
        if coarsest < places.max():
            return cls(10.0**-coarsest, digits=most)
        return cls(10.0**-coarsest, decimals=coarsest)

    @property
    def is_whole(self) -> bool:
        return self.decimals == 0

    def write(self, values: Floats) -> Floats:
        """What `values` become in a column like this one."""
        if self.is_noisy:
            return np.round(values / self.step) * self.step
        if self.decimals is not None:
            return np.round(values, self.decimals)
        if self.digits is not None:
            return np.char.mod(f"%.{self.digits}g", values).astype(float)
        return values.astype(np.float32).astype(float) if self.is_float32 else values

    def __str__(self) -> str:
        if self.decimals is not None:
            return {0: "whole numbers", 1: "1 decimal"}.get(self.decimals, f"{self.decimals} decimals")
        if self.digits is not None:
            return f"{self.digits} significant digit{'s' * (self.digits > 1)}"
        return "float32" if self.is_float32 else "full precision" + " with slight noise" * self.is_noisy


def _significant_digits(values: Floats, exponents: NDArray[Any]) -> NDArray[Any]:
    """The fewest digits that give each value back, allowing for the error of its binary form."""
    mantissas = values / 10.0 ** np.maximum(exponents, -300)
    shifted = mantissas[:, None] * 10.0 ** np.arange(_MAX_DIGITS)
    fits = np.abs(shifted - np.round(shifted)) <= 1e-15 * np.abs(shifted)
    return np.where(fits.any(axis=1), fits.argmax(axis=1) + 1, _MAX_DIGITS + 1)


def _is_float32(values: Floats) -> bool:
    """Whether they are float32 values, exactly or as the shortest text that names each."""
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    probe = slice(None, None, 1 + len(values) // _VALUES_PRINTED)
    is_exact = np.allclose(narrow, values, rtol=1e-14, atol=0)
    return is_exact or np.allclose(narrow[probe].astype(str).astype(float), values[probe], rtol=1e-14, atol=0)


def _is_wide_float32(values: Floats) -> bool:
    """Above 2**24 every float32 is a whole number, and coarser than one."""
    return bool(np.abs(values).max(initial=0) > 2**24) and _is_float32(values)
