"""Recognising this package's subjects, cheaply and without importing what they need."""

import difflib
import os
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from truing.core.files import suffix_of, user_path
from truing.data.files import JSON_SUFFIXES, is_pandas, read_start
from truing.data.settings import PARQUET_SUFFIXES, TABLE_SUFFIXES
from truing.fairness.problems.reply_columns import NESTED_COLUMNS, PROMPT_COLUMNS, REPLY_COLUMNS

PROCESS, ENVIRONMENT, BLACK_BOX, REPLIES = "decision process", "environment", "black box", "table of replies"
"""The `kind` of each problem. A saved mixture holds that of its own."""
LAYOUT = "truing_mixture"
"""The array by which a saved mixture is known."""

_ENVIRONMENT_ID = re.compile(r"([\w.-]+/)?[\w.-]+-v\d+")
_REPLY_WORD = re.compile("|".join(REPLY_COLUMNS + NESTED_COLUMNS).encode(), re.IGNORECASE)
_PROMPT_OR_SCORE_WORD = re.compile("|".join((*PROMPT_COLUMNS, "score", "reward")).encode(), re.IGNORECASE)
_HEAD_BYTES = 50_000
_ROWS_SNIFFED = 20_000


def arrays_in(target: Any) -> set[str]:
    from truing.data.arrays import array_names

    return array_names(user_path(target))


def is_process(target: Any) -> bool:
    """An archive that is nothing else is taken too, so that the error can say what it lacks."""
    is_arrays = isinstance(target, Mapping) and ("transitions" in target or "rewards" in target)
    return is_arrays or suffix_of(target) == ".npz"


def is_environment(target: Any) -> bool:
    """Hub ids can end in -v2 too, so a name counts only if Gymnasium knows it, or it is a slip for one of ours."""
    if not isinstance(target, str):
        gymnasium = sys.modules.get("gymnasium")
        return gymnasium is not None and isinstance(target, gymnasium.Env)
    if not _ENVIRONMENT_ID.fullmatch(target) or os.path.lexists(target):
        return False
    if "/" in target:  # Only the user's own code can have registered it.
        return target in getattr(sys.modules.get("gymnasium"), "registry", ())
    if not find_spec("mo_gymnasium"):
        return target.endswith("-v0") or target.startswith("mo-")
    known = environment_ids()
    ours = [name for name, is_ours in known.items() if is_ours]
    return target in known or bool(difflib.get_close_matches(target.lower(), ours, cutoff=0.85))


def environment_ids() -> dict[str, bool]:
    """Every id that Gymnasium knows, and whether it is one of MO-Gymnasium's."""
    with warnings.catch_warnings(action="ignore"):
        import gymnasium
        import mo_gymnasium

    return {name: mo_gymnasium.__name__ in str(spec.entry_point) for name, spec in gymnasium.registry.items()}


def functions_of(target: Any) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """`optimise` and `evaluate`: from a pair of functions, a dictionary, or an object with those methods."""
    if isinstance(target, tuple):  # A model and its tokenizer can be called too.
        found = target if len(target) == 2 and not hasattr(target[0], "parameters") else ()
    else:
        get = target.get if isinstance(target, dict) else lambda name: getattr(target, name, None)
        found = (get("optimise") if callable(get("optimise")) else get("optimize"), get("evaluate"))
    return (found[0], found[1]) if found and all(map(callable, found)) else None


def is_open(target: Any, kind: str) -> bool:
    """Asked of the class, since a DataFrame's `kind` may be a column."""
    return getattr(type(target), "kind", None) == kind


def is_table(target: Any) -> bool:
    is_rows = isinstance(target, list) and bool(target) and isinstance(target[0], dict)
    return is_rows or is_pandas(target) or suffix_of(target) in JSON_SUFFIXES + TABLE_SUFFIXES


def holds_replies(target: Any) -> bool:
    if not is_table(target):
        return False
    if not isinstance(target, str | os.PathLike):
        return _holds_replies(target[:_ROWS_SNIFFED] if isinstance(target, list) else target.head(_ROWS_SNIFFED))
    with suppress(OSError):
        path = user_path(target).resolve()
        return path.is_file() and _file_holds_replies(path, path.stat().st_mtime_ns, path.stat().st_size)
    return False


@lru_cache(maxsize=8)
def _file_holds_replies(path: Path, *_version: int) -> bool:
    """One command asks several times."""
    return _holds_replies(path)


def _holds_replies(target: Any) -> bool:
    """A table is parsed only if its first bytes mention replies, and prompts or scores."""
    with suppress(ValueError, OSError, zipfile.BadZipFile):
        if _REPLY_WORD.search(head := _read_head(target)) and _PROMPT_OR_SCORE_WORD.search(head):
            from truing.fairness.problems.reply_tables import looks_like_replies

            return looks_like_replies(target)
    return False


def _read_head(target: Any) -> bytes:
    if not isinstance(path := target, Path):
        return str(list(target[0] if isinstance(target, list) else getattr(target, "columns", ()))).encode()
    if suffix_of(path) in PARQUET_SUFFIXES:
        from pyarrow import parquet

        return str(parquet.read_schema(path).names).encode()
    if not zipfile.is_zipfile(path):
        return read_start(path).replace(b"\0", b"")
    with zipfile.ZipFile(path) as workbook:
        parts = (name for name in workbook.namelist() if name.endswith(("sharedStrings.xml", "sheet1.xml")))
        return b"".join(workbook.open(name).read(_HEAD_BYTES) for name in parts)
