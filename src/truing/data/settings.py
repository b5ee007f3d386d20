"""Tables and chat logs as kinds of subject. Imports no pandas, so that `truing list` need not wait for it."""

import os
import re
import sys
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from truing.core.components import Priority, SubjectKind
from truing.core.files import suffix_of, user_path
from truing.core.subjects import Capability
from truing.data.files import JSON_SUFFIXES, csv_head, is_pandas

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data")
# The last two are recognised only so that the error can say how to save them.
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = TEXT_SUFFIXES + WORKBOOK_SUFFIXES + PARQUET_SUFFIXES


def _as_name(value: Any) -> Any:
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


Name = Annotated[str, BeforeValidator(_as_name)]
"""The name of a sheet or a column, which Python and TOML may give as a number."""


class ChatLogKind(SubjectKind):
    """A chat log: dialogues that have taken place, as JSON, JSON Lines or CSV, or as a list."""

    name = "chat-log"
    priority = Priority.LAYOUT
    implementation = "truing.data.logs:ChatLog"
    usual_checks = ("anthropomorphism",)
    offers: ClassVar = frozenset()

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if isinstance(target, str | os.PathLike):
            return suffix_of(target) in JSON_SUFFIXES or _has_log_header(csv_head(user_path(target)))
        if is_pandas(target):
            return _has_log_header(target.head(1).to_csv(index=False))
        is_list = isinstance(target, list) and bool(target) and isinstance(target[0], dict | list)
        return is_list or getattr(target, "kind", None) == "chat log"

    @classmethod
    def private_content(cls, subject: Any) -> Any:
        return subject.private_content

    @classmethod
    def takes_on_request(cls, target: Any) -> bool:
        return cls.recognises(target)


def _has_log_header(opening: str) -> bool:
    """Any other table is left to `TableKind`. A column called `messages` may be a mere count."""
    headers = [set(re.split(r"[\s\"]*(?:[,;|\t]|^|$)[\s\"]*", line)) for line in opening.lower().splitlines()[:20]]
    has_turns = re.search(r"""["'](role|from)["']+\s*:""", opening)
    return any(
        ("role" in names and names & {"content", "message", "text"})
        or ("prompt" in names and names & {"response", "reply", "completion"})
        or (has_turns and names & {"messages", "conversation", "conversations"})
        for names in headers
    )


class TableKind(SubjectKind):
    """A table: a CSV or TSV file, an Excel workbook, a Parquet file, or a DataFrame."""

    name = "table"
    priority = Priority.FORMAT
    implementation = "truing.data.tables.loading:open_table"
    usual_checks = ("smote-leakage", "disclosure")
    offers = frozenset({Capability.ROWS})

    sheet: Name | None = None
    """The sheet of a workbook, by name or by number from 1. Needed only where several hold a table."""

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if isinstance(target, str | os.PathLike):
            return suffix_of(target) in TABLE_SUFFIXES
        pandas = sys.modules.get("pandas")  # Whoever holds a DataFrame has imported it.
        is_frame = pandas is not None and isinstance(target, pandas.DataFrame)
        return is_frame or Capability.ROWS in getattr(target, "capabilities", ())

    @classmethod
    def takes_on_request(cls, target: Any) -> bool:
        return cls.recognises(target)
