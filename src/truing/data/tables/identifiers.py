"""Detecting identifier (PII) columns from their names and values. A heuristic, and no guarantee."""

import re

import pandas as pd

from truing.data.cells import column_key

_KEY_NAME = re.compile(
    r"(^|[\W_])(id|pid|uuid|guid|identifier|mrn|ssn)(\W*$|_)|^(patient|person|user|customer|subject)id$"
)
_PERSONAL_NAME = re.compile(
    r"(^|[\W_])((first|last|full|sur|user)?name|e_?mail|(tele)?phone|mobile|address|zip|post(al)?_?code|zip_?code|dob"
    r"|birth_?(date|day)|date_of_birth|passport|iban|(patient|account|record|case|nhs|card|security)_(number|no|nr))"
    r"(_(number|no|nr))?\W*$"
)
_PERSONAL_VALUE = (
    r"[^@\s]+@[^@\s]+\.[^@\s]+|[0-9]{3}-[0-9]{2}-[0-9]{4}|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
)
_QUASI_NAME = re.compile(r"(^|[\W_])(zip|post(al)?_?code|zip_?code|dob|birth_?(date|day)|date_of_birth)\W*$")
_DIRECT_KEY_NAME = re.compile(r"(^|[\W_])(mrn|ssn)(\W*$|_)")
_PERSON_KEY_NAME = re.compile(
    r"(pat|pt|patient|person|user|customer|client|subj|subject|participant|respondent|member|student|employee)"
    r"_?(id|number|no|nr)|id|mrn|ssn|pid|usubjid|nhs_(number|no)|e_?mail"
)
_THING_NAME = re.compile(r"(drug|product|item|file|city|country|state|hospital|company|brand|test|class|model)_?name")
_DEMOGRAPHIC_NAME = re.compile(
    r"(^|[\W_])(age|sex|gender|race|ethnicity|marital|edu|education|occupation|city|county|region|country)($|[\W_])"
)
_CONTACT_IN_TEXT = r"[^@\s]+@[^@\s]+\.[A-Za-z]{2,}|\b[0-9]{3}-[0-9]{2,3}-[0-9]{4}\b"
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
    return has_enough_rows and are_row_numbers(values)


def are_row_numbers(values: pd.Series) -> bool:
    """In any order, and with some rows removed."""
    return values.dtype.kind == "i" and values.is_unique and int(values.max()) - int(values.min()) < 2 * len(values)


def is_direct_identifier(name: str, column: pd.Series) -> bool:
    """Whether it names or reaches a person outside the table, as a surname or an email does, and a row's key not."""
    key = column_key(name)
    is_named = _PERSONAL_NAME.search(key) or _DIRECT_KEY_NAME.search(key)
    if is_named and not (is_quasi_identifier(name) or _THING_NAME.search(key)) and is_identifier(name, column):
        return True
    return column.dtype.kind == "O" and bool(column.drop_duplicates().str.contains(_CONTACT_IN_TEXT).any())


def is_quasi_identifier(name: str) -> bool:
    """A birth date or a postcode, which identifies a person only together with other columns."""
    return bool(_QUASI_NAME.search(column_key(name)))


def is_demographic(name: str) -> bool:
    return is_quasi_identifier(name) or bool(_DEMOGRAPHIC_NAME.search(column_key(name)))


def person_key(frame: pd.DataFrame) -> str | None:
    """A column whose name says that it tells people apart, and in which some have several rows."""
    named = (name for name in frame if _PERSON_KEY_NAME.fullmatch(column_key(name)))
    return next(
        (name for name in named if is_identifier(name, frame[name]) and not frame[name].dropna().is_unique), None
    )
