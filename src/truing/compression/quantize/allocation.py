"""Mixed precision: a type for each tensor of a GGUF file, with the least estimated KL divergence for the bytes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from truing.models.sources.gguf import GgufFile

# From the smallest up. Types of fewer bits quantize very slowly, and wreck all but the largest models.
_NAMES = ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "IQ4_NL", "Q4_1", "Q5_K", "Q5_0", "Q5_1", "Q6_K", "Q8_0")
TYPES = [GGMLQuantizationType[name] for name in _NAMES]
_BLOCKS = np.array([GGML_QUANT_SIZES[type][0] for type in TYPES])
BITS = 8 * np.array([GGML_QUANT_SIZES[type][1] for type in TYPES]) / _BLOCKS
_ALIGNMENT = 32
_FOR_METADATA = 256  # What the quantizer may add to the header.


def tensor_bytes(shape: Sequence[int]) -> np.ndarray:
    """In each type. Infinite where the rows are no whole blocks."""
    padded = np.ceil(math.prod(shape) * BITS / 8 / _ALIGNMENT) * _ALIGNMENT
    return np.where(shape[-1] % _BLOCKS, np.inf, padded)


class Allocator:
    def __init__(self, base: GgufFile, costs: Mapping[str, Sequence[float]]) -> None:
        """`base` is in 16 bits, except for what llama.cpp never quantizes. `costs` has each type's, by tensor."""
        tensors = {
            name: one
            for name, one in base.tensors.items()
            if one.type_name != "F32" and np.isfinite(tensor_bytes(one.shape)).any()
        }
        self.names = [*tensors]
        self.weights = sum(math.prod(one.shape) for one in tensors.values())
        self._sizes = np.array([tensor_bytes(one.shape) for one in tensors.values()]).reshape(-1, len(TYPES))
        self._is_measured = np.array([name in costs for name in tensors], bool)
        self.costs = np.array([costs.get(name, np.zeros(len(TYPES))) for name in tensors])
        stored = sum(one.row_count * one.row_bytes for one in tensors.values())
        self._fixed = base.parts[0].stat().st_size - stored + _FOR_METADATA
        self.smallest = self._fixed + int(self._sizes.min(1).sum())
        self.largest = self._fixed + int(self._sizes[:, -1].sum())

    def bytes_at(self, bits: float) -> int:
        return min(self.largest, max(self.smallest, self._fixed + math.ceil(bits * self.weights / 8)))

    def bits_at(self, size: int) -> float:
        return 8 * (size - self._fixed) / self.weights

    def uniform(self, bits: float) -> np.ndarray:
        """For each tensor, the largest type of at most these bits that fits it, or else the smallest that does."""
        sizes = np.where(np.isfinite(self._sizes) & (bits >= BITS), self._sizes, -1)
        return np.where(sizes.max(1) > 0, sizes.argmax(1), self._sizes.argmin(1))

    def allocate(self, budget: int) -> dict[str, GGMLQuantizationType]:
        """Greedily takes the upgrade that saves most for each byte. An unmeasured tensor gets the mean bits."""
        every, least = np.arange(len(self.names)), self._sizes.argmin(1)
        for bits in (self.bits_at(budget + 1), 0):
            chosen = np.where(self._is_measured, least, self.uniform(bits))
            if self._fixed + self._sizes[every, chosen].sum() <= budget:
                break
        costs = np.where(np.isfinite(self._sizes), self.costs, np.inf)
        while True:
            left = budget - self._fixed - self._sizes[every, chosen].sum()
            more, saved = self._sizes - self._sizes[every, chosen, None], costs[every, chosen, None] - costs
            fits = (more >= 0) & (more <= left) & (saved > 0)
            if not fits.any():
                return {name: TYPES[at] for name, at in zip(self.names, chosen, strict=True)}
            gains = np.divide(saved, np.maximum(more, 1e-9), where=fits, out=np.zeros_like(saved))
            tensor, type = np.unravel_index(gains.argmax(), gains.shape)
            chosen[tensor] = type
