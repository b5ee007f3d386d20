"""The table as a kind of subject. Imports no pandas, so that `truing list` and `--help` need not wait for it."""

import os
import sys
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import BeforeValidator

from truing.core.components import SubjectKind
from truing.core.subjects import Capability

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data")
# The last two are recognised only so that the error can say how to save them.
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")


def _as_name(value: Any) -> Any:
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


Name = Annotated[str, BeforeValidator(_as_name)]
"""The name of a sheet or a column, which Python and TOML may give as a number."""


class TableKind(SubjectKind):
    """A table: a CSV or TSV file, an Excel workbook, a Parquet file, or a DataFrame."""

    name = "table"
    implementation = "truing.data.tables.opening:open_table"
    usual_checks = ("smote-leakage",)
    offers = frozenset({Capability.ROWS})

    sheet: Name | None = None
    """The sheet of a workbook, by name or by number from 1. Needed only where several hold a table."""

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if isinstance(target, str | os.PathLike):
            suffixes = TEXT_SUFFIXES + WORKBOOK_SUFFIXES + PARQUET_SUFFIXES
            return PurePath(target).suffix.lower() in suffixes
        pandas = sys.modules.get("pandas")  # Whoever holds a DataFrame has imported it.
        is_frame = pandas is not None and isinstance(target, pandas.DataFrame)
        return is_frame or Capability.ROWS in getattr(target, "capabilities", ())
