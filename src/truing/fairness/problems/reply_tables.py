"""Reading candidate replies, each scored by several groups' reward models."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from truing.core.errors import InputError
from truing.core.files import suffix_of, user_path
from truing.core.wording import listed
from truing.data.cells import column_key
from truing.data.files import JSON_SUFFIXES
from truing.data.records import Record, read_records
from truing.data.tables.loading import read_table
from truing.data.tables.table import Table
from truing.fairness.problems.reply_columns import NESTED_COLUMNS, PROMPT_COLUMNS, REPLY_COLUMNS

_MOST_UNRATED = 0.1
_GROUP_COLUMNS = ("stakeholder", "group", "reward_model")
_SCORE_COLUMNS = ("score", "reward", "scores", "rewards")
_SCORE = re.compile(r"(^|_)(scores?|rewards?|rm)(_|\d|$)")
_NEVER = re.compile(r"(^|_)(id|idx|index|rank)$|(^|_)(mean|average|avg|total|sum)(_|$)")
_BOOKKEEPING = re.compile(
    r"(^|_)(no|number|row|turn|sample|seed|len|length|tokens|temperature|time|timestamp|created|"
    r"latency|ms|seconds|cost|weight|chosen|selected|policy|probability|prob|logprob)$|^unnamed|^column_\d|^(n|num)_"
)


def read_replies(source: Any, sheet: str | None = None) -> tuple[Table, list[str]]:
    """A row for each reply, whichever way the file is laid out, and the columns that seem to hold groups' scores."""
    groups: dict[str, None] = {}
    if isinstance(source, list) or suffix_of(source) in JSON_SUFFIXES:
        if sheet is not None:
            raise InputError("Only a workbook has sheets. Drop --sheet.")
        is_file = isinstance(source, str | os.PathLike)
        records = read_records(user_path(source) if is_file else source, PROMPT_COLUMNS + NESTED_COLUMNS)
        table = read_table(pd.DataFrame([row for record in records for row in _rows(record, groups)]))
        table.name = str(source) if is_file else "the list given"
    else:
        table = read_table(source, sheet)
    table = _pivot_wide(table, groups)
    return table, [table.column(name) for name in groups] or _score_columns(table)


def looks_like_replies(source: Any) -> bool:
    """Several different replies to one prompt, with several scores. A chat log's prompts seldom repeat."""
    table, scores = read_replies(source)
    prompt, reply = prompt_column(table), _reply_column(table)
    if len(scores) < 2 or not reply or table.frame.duplicated(list(filter(None, [prompt, reply]))).mean() > 0.5:
        return False
    is_named = all(_SCORE.search(column_key(name)) for name in scores)
    if prompt is None:
        return is_named and table.frame[reply].dtype.kind not in "biuf"
    return table.frame[prompt].nunique() <= len(table.frame) * (0.99 if is_named else 0.5)


def prompt_column(table: Table) -> str | None:
    return table.first_column(PROMPT_COLUMNS)


def drop_unrated(table: Table, names: Sequence[str]) -> tuple[Table, np.ndarray]:
    """Without the replies that lack a score, and their places. Where many do, the rest may be no fair sample."""
    frame = table.frame.reset_index(drop=True)
    is_unrated = frame[list(names)].isna().any(axis=1).to_numpy()
    is_unrated = is_unrated & (is_unrated.sum() <= max(1, _MOST_UNRATED * len(frame)))
    return Table(table.name, frame[~is_unrated], notes=table.notes), np.flatnonzero(is_unrated)


def numbers_in(table: Table, names: Sequence[str]) -> np.ndarray:
    values = table.frame[list(names)].apply(_as_numbers).to_numpy(dtype=float)
    if len(faults := np.argwhere(~np.isfinite(values))):
        row, column = faults[0]
        cell = table.frame[names[column]].iloc[row]
        found = "has no finite number" if pd.isna(cell) else f"holds {cell!r:.40}"
        place = f"{table.name}, reply {table.frame.index[row] + 1}"
        more = f" (the first of {len(faults):,} such cells)" if len(faults) > 1 else ""
        raise InputError(f"{place}: {names[column]} {found}{more}. Fill it in, or drop the row.")
    return values


def _score_columns(table: Table) -> list[str]:
    """Columns named as scores or rewards, if there are several. Otherwise all numeric ones that are not metadata."""
    taken = {prompt_column(table), _reply_column(table)}
    keys = {name: key for name in table.frame if name not in taken and not _NEVER.search(key := column_key(name))}
    if len(named := [name for name, key in keys.items() if _SCORE.search(key) and _is_numeric(table, name, 0)]) > 1:
        return named
    return [name for name, key in keys.items() if not _BOOKKEEPING.search(key) and _is_numeric(table, name, 0.5)]


def _as_numbers(cells: pd.Series) -> pd.Series:
    if cells.dtype.kind in "biuf":
        return cells.astype(float)
    return pd.to_numeric(cells.astype(str).str.lower().replace({"true": "1", "false": "0"}), errors="coerce")


def _is_numeric(table: Table, name: str, share: float) -> bool:
    """A stray word must not make a stakeholder vanish. It is named when the column is read."""
    cells = table.frame[name].dropna()
    numbers = pd.to_numeric(cells.astype(str), errors="coerce").notna().sum()
    return cells.dtype.kind != "M" and numbers > share * len(cells)


def _reply_column(table: Table) -> str | None:
    return table.first_column([*REPLY_COLUMNS, *(f"{name}_id" for name in REPLY_COLUMNS)])


def _rows(record: Record, groups: dict[str, None]) -> Iterator[dict[str, Any]]:
    """A record is one reply, or a prompt with a list of them. Scores may stand in an object or a list of their own."""
    nested = next((key for key in NESTED_COLUMNS if isinstance(record.cells.get(key), list)), None)
    shared = {key: value for key, value in record.cells.items() if key != nested}
    replies: list[Any] = record.cells[nested] if nested else [{}]
    for number, reply in enumerate(replies):
        if not isinstance(reply, Mapping):
            raise record.error(f'each of the {nested} must be an object, as in {{"reply": "...", "scores": {{...}}}}.')
        row = shared | ({"candidate_id": number} if nested else {}) | {column_key(k): v for k, v in reply.items()}
        for key in (key for key in _SCORE_COLUMNS if isinstance(row.get(key), Mapping | list)):
            scores: Any = row.pop(key)
            named = scores if isinstance(scores, Mapping) else {f"score_{i}": score for i, score in enumerate(scores)}
            row |= named
            groups |= dict.fromkeys(named)
        yield {key: str(value) if isinstance(value, Mapping | list) else value for key, value in row.items()}


def _pivot_wide(table: Table, groups: dict[str, None]) -> Table:
    """Pivots a long table, with a row for each reply and group, to a column for each group."""
    group, score, reply = table.first_column(_GROUP_COLUMNS), table.first_column(_SCORE_COLUMNS), _reply_column(table)
    if not (group and score and reply):
        return table
    keys = [*filter(None, [prompt_column(table)]), reply]
    if (faults := table.frame.duplicated([*keys, group]) | table.frame[[*keys, group]].isna().any(axis=1)).any():
        raise InputError(
            f"{table.name}, row {faults.argmax() + 1} of the data: its {listed([*keys, group])} are empty, or those of "
            "an earlier row. Give one score for each."
        )
    wide = table.frame.pivot(index=keys, columns=group, values=score).rename(columns=str)
    groups |= dict.fromkeys(wide)
    return Table(table.name, wide.reset_index().rename_axis(columns=None), notes=table.notes)
