"""Tables that come with their own names and types: Parquet files and DataFrames."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import compute, parquet

from truing.core.errors import InputError, first_line
from truing.data.files import read_bytes
from truing.data.tables.cells import cell_text
from truing.data.tables.grid import Dialect, Grid
from truing.data.tables.layout import distinct_names
from truing.data.tables.limits import refuse_large_unpacked, refuse_many_cells

PARQUET_SIGNATURE = b"PAR1"


def read_parquet(path: Path) -> Grid:
    frame = _read(path, lambda table: table.to_pandas(ignore_metadata=True, integer_object_nulls=True))
    return frame_grid(frame, str(path), Dialect(suffix=".parquet"))


def parquet_rows(path: Path) -> list[dict[str, Any]]:
    return _read(path, lambda table: table.to_pylist())


def _read(path: Path, convert: Callable[[Any], Any]) -> Any:
    content = pa.py_buffer(read_bytes(path))
    try:
        facts = parquet.read_metadata(content)
        # Counted by values, since one row may hold a long list.
        groups = [facts.row_group(number) for number in range(facts.num_row_groups)]
        parts = [group.column(number) for group in groups for number in range(facts.num_columns)]
        values = sum(part.num_values for part in parts)
        refuse_many_cells(str(path), max(facts.num_rows, values // max(1, facts.num_columns)), facts.num_columns)
        refuse_large_unpacked(str(path), sum(part.total_uncompressed_size for part in parts))
        # A text is stored once, so it stays that way until the size of all its copies is known.
        texts = [column.path for column in facts.schema if column.physical_type == "BYTE_ARRAY"]
        table = parquet.ParquetFile(content, read_dictionary=texts).read()
        refuse_large_unpacked(str(path), sum(_text_size(chunk) for column in table.columns for chunk in column.chunks))
        return convert(table)
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or is no Parquet file: {first_line(error)}. Copy it again from its source."
        ) from None


def frame_grid(frame: pd.DataFrame, name: str, dialect: Dialect) -> Grid:
    """A copy, in which each named level of the index is a column."""
    if frame.empty:
        raise InputError(f"{name} has no rows or no columns. Give a table with both.")
    if levels := [level for level in frame.index.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(levels)
    grid = Grid(name, frame.set_axis(range(1, len(frame) + 1)).copy(), dialect)
    labels = (label if isinstance(label, tuple) else (label,) for label in frame.columns)
    grid.cells.columns = distinct_names((" ".join(map(cell_text, label)) for label in labels), grid)
    return grid


def _text_size(chunk: pa.Array) -> int:
    if pa.types.is_struct(chunk.type):
        return sum(map(_text_size, chunk.flatten()))
    if pa.types.is_nested(chunk.type):
        return _text_size(chunk.values)
    if not pa.types.is_dictionary(chunk.type):
        return 0
    return compute.sum(compute.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
