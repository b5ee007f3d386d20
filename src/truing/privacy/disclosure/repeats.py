"""Rows that stand in a table several times, where chance cannot explain it."""

import numpy as np
import pandas as pd

from truing.data.tables import Table
from truing.privacy.disclosure.columns import comparable, fold, one_hot_groups
from truing.privacy.disclosure.encoding import Rows, encode
from truing.privacy.disclosure.identifiers import identifier_columns
from truing.privacy.disclosure.matching import distinctive_repeats
from truing.privacy.disclosure.visits import has_visits
from truing.privacy.leakage.precision import Indices


def repeat_counts(table: Table) -> Indices:
    """How often each row stands in the table, whatever its identifiers. Rows that are equal by nature count apart."""
    cells = _cells(table)
    if not cells.duplicated().any():
        return np.ones(len(table.frame), dtype=np.intp)
    owners = distinctive_repeats(_rows(cells))
    return np.unique(owners, return_counts=True)[1]


def has_near_repeats(table: Table) -> bool:
    cells = _cells(table)
    return not cells.empty and has_visits(_rows(cells), np.arange(len(cells)))


def _cells(table: Table) -> pd.DataFrame:
    keys = identifier_columns(table)
    return pd.DataFrame({name: comparable(values) for name, values in table.frame.items() if name not in keys})


def _rows(cells: pd.DataFrame) -> Rows:
    return encode([fold(cells, one_hot_groups(cells))]).tables[0]
