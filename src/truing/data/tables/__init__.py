"""Tables as people save them: delimited text, workbooks, Parquet files and DataFrames."""

from truing.data.tables.loading import read_table
from truing.data.tables.table import Table
from truing.data.tables.writing import write_table

__all__ = ["Table", "read_table", "write_table"]
