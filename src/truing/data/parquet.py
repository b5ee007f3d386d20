"""Reading Parquet files, within the limits on a table's size."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import compute, parquet

from truing.core.errors import InputError, first_line
from truing.data.files import read_bytes
from truing.data.limits import refuse_large_unpacked, refuse_many_cells

PARQUET_SIGNATURE = b"PAR1"


def read_parquet(path: Path, convert: Callable[[pa.Table], Any]) -> Any:
    """`convert` turns the Arrow table into the result. Damage may show only then."""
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


def _text_size(chunk: pa.Array) -> int:
    if pa.types.is_struct(chunk.type):
        return sum(map(_text_size, chunk.flatten()))
    if pa.types.is_nested(chunk.type):
        return _text_size(chunk.values)
    if not pa.types.is_dictionary(chunk.type):
        return 0
    return compute.sum(compute.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
