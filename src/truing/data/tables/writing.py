"""Writing a table in the format that its file name asks for."""

from pathlib import Path

import pandas as pd

from truing.core.files import replacing
from truing.data.settings import PARQUET_SUFFIXES
from truing.data.tables.table import Table


def write_table(frame: pd.DataFrame, path: Path, like: Table | None = None) -> None:
    with replacing(path) as partial:
        if path.suffix.lower() in PARQUET_SUFFIXES:
            frame.to_parquet(partial, index=False)
        else:
            frame.to_csv(partial, index=False)
