"""Size limits for tables. Readers check them before unpacking, as a guard against decompression bombs."""

from truing.core.errors import InputError
from truing.data.files import MEGABYTE

MAX_CELLS = 32_000_000
MAX_COLUMNS = 5_000
MAX_UNPACKED_BYTES = 1_000 * MEGABYTE


def refuse_many_cells(name: str, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise InputError(
            f"{name} spans at least {rows:,} rows by {columns:,} columns, and the limit is {MAX_CELLS:,} cells in "
            f"{MAX_COLUMNS:,} columns. Delete any stray cells far from the table, or give a part of it."
        )


def refuse_large_unpacked(name: str, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{name} unpacks to {size // MEGABYTE:,} MB, and the limit is {MAX_UNPACKED_BYTES // MEGABYTE:,} MB. "
            "Give a part of it instead."
        )
