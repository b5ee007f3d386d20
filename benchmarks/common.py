"""What the benchmarks share."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def data_file(relative: str) -> Path:
    path = Path(os.environ.get("TRUING_DATA", "data")) / relative
    if not path.exists():
        sys.exit(f"{path} is missing. Set TRUING_DATA; docs/benchmarks.md says where to get the data.")
    return path


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result
