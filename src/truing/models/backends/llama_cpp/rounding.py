"""The values that llama.cpp's quantizer gives some rows of a matrix."""

import ctypes
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gguf
import numpy as np


def rounded(rows: np.ndarray, type: gguf.GGMLQuantizationType, importance: np.ndarray) -> np.ndarray:
    """The rows must be finite, and as wide as whole blocks of the type. `importance` has a weight for each column."""
    rows, importance = (np.ascontiguousarray(array, np.float32) for array in (rows, importance))
    stored = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, type), np.uint8)
    _quantize_chunk()(type, rows.ctypes.data, stored.ctypes.data, 0, *rows.shape, importance.ctypes.data)
    return gguf.dequantize(stored, type)


@cache
def _quantize_chunk() -> Any:
    """It is in ggml's public interface, which llama-cpp-python ships and does not wrap."""
    package: Any = find_spec("llama_cpp")
    function = ctypes.CDLL(str(min(Path(package.origin).parent.glob("lib/*ggml-base.*")))).ggml_quantize_chunk
    function.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    return function
