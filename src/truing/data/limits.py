"""How large a table may be. A small file can unpack into a vast one, so each reader asks before it unpacks."""

from truing.core.errors import InputError
from truing.data.files import MEGABYTE

MOST_CELLS = 20_000_000
MOST_COLUMNS = 5_000
LARGEST_UNPACKED = 1_000 * MEGABYTE


def refuse_many_cells(name: str, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS or rows * columns > MOST_CELLS:
        raise InputError(
            f"{name} spans at least {rows:,} rows by {columns:,} columns, and the limit is {MOST_CELLS:,} cells in "
            f"{MOST_COLUMNS:,} columns. Delete any stray cells far from the table, or give a part of it."
        )


def refuse_large_unpacked(name: str, size: int) -> None:
    if size > LARGEST_UNPACKED:
        raise InputError(
            f"{name} unpacks to {size // MEGABYTE:,} MB, and the limit is {LARGEST_UNPACKED // MEGABYTE:,} MB. "
            "Give a part of it instead."
        )
