"""Spending a privacy budget at most once, wherever the run is killed."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd
import pyarrow as pa

from truing.core import progress
from truing.core.errors import InputError
from truing.core.files import sync

_SAMPLE_FILE = "draw.parquet"


def sample_once(sample: Callable[[], pd.DataFrame], scratch: Path) -> pd.DataFrame:
    """Calls `sample` at most once: a resumed run gets the rows that first left the process.

    They are written straight to their place. The usual temporary file would be worse here: a kill could leave one
    sample under that name, and the next run would make another. So there are three states, and the file tells which:
    absent or empty, nothing got out; whole, it is the release; torn, something got out and cannot be completed.
    """
    path = scratch / _SAMPLE_FILE
    if path.exists() and path.stat().st_size:
        progress.say("Using the rows that were drawn before the run stopped. The budget is not spent again.")
    else:
        scratch.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")  # A folder that cannot be written to should fail before the draw.
        path.write_bytes(sample().to_parquet(index=False))
        sync(path)
    try:
        return pd.read_parquet(path)
    except (pa.ArrowException, OSError):
        raise InputError(
            f"{path} holds part of a private table, so drawing another could spend the budget twice. "
            "If nobody has read or copied that file, delete it and run the command again. "
            "Otherwise count the budget as spent."
        ) from None
