"""What the experiments share."""

import os
import sys
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def data_file(relative: str) -> Path:
    path = Path(os.environ.get("TRUING_DATA", "data")) / relative
    if not path.exists():
        sys.exit(f"{path} is missing. Set TRUING_DATA; docs/benchmarks.md says where to get the data.")
    return path


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, ready for the method's page."""
    print()
    for cells in chain([headings, ["---"] * len(headings)], rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
