"""Identifier columns in a release: which name people, and which hold the real table's values."""

import numpy as np
import pandas as pd

from truing.core.evidence import Row
from truing.data.tables import Table
from truing.data.tables.cells import as_text
from truing.data.tables.identifiers import are_row_numbers, is_direct_identifier, is_quasi_identifier
from truing.privacy.disclosure.columns import counterpart
from truing.privacy.disclosure.copies import Excess

_RATIO = 1.5
_UNMISTAKABLE_LENGTH = 12


def identifier_columns(table: Table) -> set[str]:
    """Those that are judged by themselves. A birth date or a postcode is attacked with the other columns."""
    return {name for name in table.identifiers if not is_quasi_identifier(name)}


def examine_identifiers(release: Table, real: Table | None, owners: np.ndarray | None = None) -> Row:
    """Sorts the release's identifiers into `real`, `unverified` and `harmless` ones. `owners` is for the real rows."""
    found: Row = {"real": [], "unverified": [], "harmless": []}
    keys = identifier_columns(release) | (identifier_columns(real) if real else set())
    for name, values in release.frame.items():
        known = counterpart(name, real) if real else None
        is_direct = is_direct_identifier(name, values)
        if not (is_direct or name in keys or known in keys):
            continue
        if real is None or known is None:
            # A column may have been renamed.
            others = [real.frame[other] for other in identifier_columns(real)] if real else []
            is_real = not are_row_numbers(values) and any(_holds_values_of(values, one, owners) for one in others)
            found["real" if is_real else "unverified" if is_direct else "harmless"].append(name)
        else:
            is_real = (is_direct or not are_row_numbers(values)) and _holds_values_of(values, real.frame[known], owners)
            found["real" if is_real else "harmless"].append(name)
    return found


def _holds_values_of(released: pd.Series, real: pd.Series, owners: np.ndarray | None) -> bool:
    """Invented surnames are often somebody's, so the control is how often the real people share theirs."""
    real = real if owners is None else real[~pd.Series(owners).duplicated().to_numpy()]
    ours, theirs = (as_text(side.dropna()).str.casefold() for side in (released, real))
    if ours.empty or theirs.empty:
        return False
    is_held, shared = theirs.isin(ours.unique()), int(theirs.duplicated(keep=False).sum())
    if not shared and (theirs[is_held].str.len() >= _UNMISTAKABLE_LENGTH).any():
        return True
    return Excess(int(is_held.sum()), len(theirs), shared, len(theirs), len(ours) / len(theirs)).is_clear(_RATIO)
