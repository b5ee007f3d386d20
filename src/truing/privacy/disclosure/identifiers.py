"""Identifier columns in a release: which name people, and which hold the real table's values."""

import hashlib

import numpy as np
import pandas as pd
from scipy.stats import poisson

from truing.core.evidence import Row
from truing.data.tables import Table
from truing.data.tables.cells import as_text
from truing.data.tables.identifiers import are_row_numbers, is_direct_identifier, is_quasi_identifier
from truing.privacy.disclosure.columns import counterpart
from truing.privacy.disclosure.copies import SIGNIFICANCE, Excess

_RATIO, _QUOTE_RATIO = 1.5, 3.0
_PROSE = r"(?:\S+\s+){4}\S"  # Five words or more.
_UNMISTAKABLE_LENGTH = 12


def identifier_columns(table: Table) -> set[str]:
    """Those that are judged by themselves. A birth date or a postcode is attacked with the other columns."""
    return {name for name in table.identifiers if not is_quasi_identifier(name)}


def examine_identifiers(release: Table, real: Table | None, owners: np.ndarray | None = None) -> Row:
    """Sorts the release's identifiers and free text into `real`, `unverified`, `unread` and `harmless` columns.

    `owners` is for the real rows.
    """
    found: Row = {"real": [], "unverified": [], "unread": [], "harmless": []}
    keys = identifier_columns(release) | (identifier_columns(real) if real else set())
    people = pd.DataFrame() if real is None else real.frame
    people = people if owners is None else people[~pd.Series(owners).duplicated().to_numpy()]
    for name, values in release.frame.items():
        known = counterpart(name, real) if real else None
        is_direct = is_direct_identifier(name, values)
        if known and _quotes(values, people[known]):
            found["real"].append(name)
        elif is_direct or name in keys or known in keys:
            # A column may have been renamed.
            sources = [known] if known else identifier_columns(real) if real else []
            is_telling = (is_direct and known) or not _counts_rows(values)
            if is_telling and any(_holds_values_of(values, people[source]) for source in sources):
                found["real"].append(name)
            elif is_direct and not known:
                found["unverified"].append(name)
            else:
                is_unread = (not is_direct and _is_prose(values).any()) if known else _has_words(values)
                found["unread" if is_unread else "harmless"].append(name)
    return found


def _counts_rows(values: pd.Series) -> bool:
    """Row numbers, also after a prefix, as in P0001. Any two tables share those."""
    if values.dtype.kind != "O":
        return are_row_numbers(values)
    if not values.str.fullmatch(r"\D*[0-9]{1,18}").all() or values.str.rstrip("0123456789").nunique() > 1:
        return False
    return are_row_numbers(values.str.replace(r"\D", "", regex=True).astype("int64"))


def _is_prose(values: pd.Series) -> pd.Series:
    return values.str.contains(_PROSE) if values.dtype.kind == "O" else pd.Series(False, values.index)


def _has_words(values: pd.Series) -> bool:
    """Names or notes, as against keys."""
    return values.dtype.kind == "O" and values.dropna().str.contains(r"^\D+$|[^\W\d] | [^\W\d]").mean() > 0.5


def _quotes(released: pd.Series, real: pd.Series) -> bool:
    """Whether it repeats notes that one real person each has, in a column that is mostly empty or alike."""
    if released.dtype.kind != "O" or real.dtype.kind != "O":
        return False
    sizes = real[_is_prose(real)].value_counts()
    own, twice = sizes.index[sizes == 1], 2 * int((sizes == 2).sum())
    if own.empty:
        return False
    hits = int(own.isin(released[_is_prose(released)]).sum())
    # Long names of categories are rare too, but then about as many have two holders.
    return Excess(hits, len(own), twice, len(own) + twice, len(released) / len(real)).is_clear(_QUOTE_RATIO)


def _holds_values_of(released: pd.Series, real: pd.Series) -> bool:
    """Invented surnames are often somebody's, so the control is how often the real people share theirs."""
    ours, theirs = (as_text(side.dropna()) for side in (released, real))
    if ours.empty or theirs.empty:
        return False
    if _holds_digests_of(ours, theirs):
        return True
    ours, theirs = _in_any_order(ours), _in_any_order(theirs)
    is_held, shared = theirs.isin(ours.unique()), int(theirs.duplicated(keep=False).sum())
    if not shared and (theirs[is_held].str.len() >= _UNMISTAKABLE_LENGTH).any():
        return True
    if not shared and real.dtype.kind == "i":  # Record numbers are sparse in their range, so a few are enough.
        by_chance = len(ours) * len(theirs) / (int(real.max()) - int(real.min()) + 1)
        if poisson.sf(is_held.sum() - 1, _RATIO * by_chance) < SIGNIFICANCE:
            return True
    return Excess(int(is_held.sum()), len(theirs), shared, len(theirs), len(ours) / len(theirs)).is_clear(_RATIO)


def _in_any_order(text: pd.Series) -> pd.Series:
    """`Smith, Ann` is `ann smith`."""
    text = text.str.casefold()
    has_several = text.str.contains("[ ,]")
    return text.mask(has_several, text[has_several].map(lambda one: " ".join(sorted(one.replace(",", " ").split()))))


def _holds_digests_of(released: pd.Series, real: pd.Series) -> bool:
    """An unsalted hash hides nothing: whoever knows a person's number or address can compute it."""
    digests = set(released[released.str.fullmatch("[0-9a-fA-F]{16,128}")].str.lower().str[:16])
    if len(digests) < released.nunique() / 2:
        return False
    return any(
        hashlib.new(kind, value.encode(), usedforsecurity=False).hexdigest()[:16] in digests
        for value in {*real, *real.str.lower()}
        for kind in ("md5", "sha1", "sha256", "sha512")
    )
