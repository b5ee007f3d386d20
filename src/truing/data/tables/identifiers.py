"""Detecting identifier (PII) columns from their names and values. A heuristic, and no guarantee."""

import re

import pandas as pd

from truing.data.cells import column_key

_KEY_NAME = re.compile(r"(^|[\W_])(id|uuid|guid|identifier|mrn|ssn)(\W*$|_)|^(patient|person|user|customer|subject)id$")
_PERSONAL_NAME = re.compile(
    r"(^|[\W_])((first|last|full|sur|user)?name|e_?mail|(tele)?phone|mobile|address|zip|post(al)?_?code|zip_?code|dob"
    r"|birth_?(date|day)|date_of_birth|passport|iban|(patient|account|record|case|nhs|card|security)_(number|no|nr))"
    r"(_(number|no|nr))?\W*$"
)
_PERSONAL_VALUE = (
    r"[^@\s]+@[^@\s]+\.[^@\s]+|[0-9]{3}-[0-9]{2}-[0-9]{4}|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
)
_MAX_CLASSES = 10
_MIN_ROWS = 20


def is_identifier(name: str, column: pd.Series) -> bool:
    values, key = column.dropna(), column_key(name)
    distinct = values.nunique()
    # A `class_id` with three values tells rows apart no better than any other category.
    if distinct < 2 or (distinct <= _MAX_CLASSES and distinct < len(values) / 2):
        return False
    is_measurement = values.dtype.kind == "f" and (values % 1 != 0).any()
    if _KEY_NAME.search(key) or key.startswith("_index_level") or (_PERSONAL_NAME.search(key) and not is_measurement):
        return True
    has_enough_rows = len(values) >= _MIN_ROWS
    if isinstance(values.dtype, pd.StringDtype):
        return (has_enough_rows and distinct > 0.9 * len(values)) or values.str.fullmatch(_PERSONAL_VALUE).mean() > 0.5
    if values.dtype.kind != "i" or distinct < len(values) or not has_enough_rows:
        return False
    # Row numbers, in any order and with some rows removed.
    return int(values.max()) - int(values.min()) < 2 * len(values)
