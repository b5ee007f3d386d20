"""Rows that stand in a table several times, where chance cannot explain it."""

import numpy as np
import pandas as pd

from truing.data.tables import Table
from truing.privacy.disclosure.columns import comparable, fold, one_hot_groups
from truing.privacy.disclosure.encoding import encode
from truing.privacy.disclosure.identifiers import identifier_columns
from truing.privacy.disclosure.matching import distinctive_repeats
from truing.privacy.leakage.precision import Indices


def repeat_counts(table: Table) -> Indices:
    """How often each row stands in the table, whatever its identifiers. Rows that are equal by nature count apart."""
    keys = identifier_columns(table)
    cells = pd.DataFrame({name: comparable(values) for name, values in table.frame.items() if name not in keys})
    if not cells.duplicated().any():
        return np.ones(len(table.frame), dtype=np.intp)
    owners = distinctive_repeats(encode([fold(cells, one_hot_groups(cells))]).tables[0])
    return np.unique(owners, return_counts=True)[1]
