"""From what the user named to a `Table`."""

from pathlib import Path
from typing import Any

import pandas as pd

from truing.data.settings import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES, TableKind
from truing.data.tables.table import Table


def open_table(settings: TableKind, target: Any) -> Table:
    return read_table(target, settings.sheet)


def read_table(source: Any, sheet: str | None = None) -> Table:
    if isinstance(source, Table):
        return source
    if isinstance(source, pd.DataFrame):
        return Table("DataFrame", source.rename(columns=str).reset_index(drop=True))
    path = Path(source)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return Table(str(path), pd.read_excel(path, sheet_name=sheet or 0, engine="calamine"))
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return Table(str(path), pd.read_parquet(path))
    return Table(str(path), pd.read_csv(path, float_precision="round_trip"))
