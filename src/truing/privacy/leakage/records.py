"""The file of recovered records: the one place where their values are written."""

import io
import math
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from truing.core.errors import InputError
from truing.core.files import replacing
from truing.data.grid import Dialect
from truing.data.settings import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES
from truing.data.tables.writing import write_delimited
from truing.privacy.leakage.class_audit import ClassAudit
from truing.privacy.leakage.point_cloud import PointCloud
from truing.privacy.leakage.precision import Floats, Indices, Precision
from truing.privacy.leakage.release import Release

_VOTING_NEIGHBOURS = 5
_DIGITS_KEPT = 11  # Beyond these, an intersection shows only the error of our own arithmetic.
# Truncated rows lie half a unit too near zero, and rounded ones do not. A quarter restores both.
_WHOLE_NUMBER_SHIFT = 0.25


def as_csv(release: Release, audits: Iterable[ClassAudit]) -> bytes:
    frame = release.table.frame
    parts = [frame.iloc[:0]]
    for audit in audits:
        if audit.cloud and audit.result is not None:
            parts.append(frame.iloc[np.sort(audit.rows[audit.cloud.rows[audit.result.picked]])])
            if len(audit.result.rebuilt):
                parts.append(_rebuild_records(audit, audit.cloud, audit.result.rebuilt))
    records = pd.concat(parts, ignore_index=True)
    for name in records:
        if frame[name].dtype.kind in "iu":
            records[name] = records[name].astype("Int64")
    write_delimited(records, content := io.BytesIO(), Dialect(), ",")
    return content.getvalue()


def validate_path(path: Path) -> None:
    """Refuses an unusable path before the attack runs."""
    if path.suffix.lower() in (*WORKBOOK_SUFFIXES, *PARQUET_SUFFIXES):
        raise InputError(f"--save-records writes comma-separated text. Name it {path.with_suffix('.csv')}.")
    if path.is_dir():
        raise InputError(f"--save-records {path} is a folder. Name a file, such as {path / 'records.csv'}.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not (path.exists() or os.access(folder, os.W_OK)):
        raise InputError(f"--save-records {path}: cannot write in {folder}. Choose another place.")


def refuse_other_content(path: Path, content: bytes) -> None:
    if not (path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content):
        raise InputError(
            f"--save-records {path} already exists, and holds something else. It was left as it is. "
            "Choose another name, or move it away."
        )


def save(path: Path, content: bytes) -> None:
    if os.path.lexists(path):
        refuse_other_content(path, content)
        return
    try:
        with replacing(path) as partial:
            partial.touch(mode=0o600)  # These are the very rows that should not get out.
            partial.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --save-records.") from None


def _rebuild_records(audit: ClassAudit, cloud: PointCloud, points: Floats) -> pd.DataFrame:
    """Numbers come from the lines. Categories are those of the nearest rows, and identifiers stay empty."""
    release = audit.release
    rows = release.table.frame.iloc[audit.rows]
    values = cloud.values(points, len(release.columns))
    voters = cloud.rows[cloud.space.neighbours(points, cloud.points, _VOTING_NEIGHBOURS)]
    columns, categories = {}, audit.categories
    for name in rows:
        if name in categories or rows[name].nunique() < 2:
            columns[name] = rows[name].iloc[_majority(pd.factorize(rows[name])[0], voters)].reset_index(drop=True)
        elif name in release.columns:
            index = release.columns.index(name)
            columns[name] = pd.Series(_round_like(values[:, index], release.values[audit.rows, index]))
    return pd.DataFrame(columns)


def _majority(codes: Indices, voters: Indices) -> Indices:
    """Majority vote: for each group of neighbours, the nearest one that holds its commonest code."""
    votes = codes[voters]
    return voters[np.arange(len(voters)), (votes[:, :, None] == votes[:, None]).sum(axis=2).argmax(axis=1)]


def _round_like(values: Floats, column: Floats) -> Floats:
    precision = Precision.of(column)
    if precision.is_whole:
        return np.round(values + _WHOLE_NUMBER_SHIFT * np.sign(values)) + 0.0
    finest = max(precision.step, float(np.nanmax(np.abs(column))) * 10.0**-_DIGITS_KEPT)
    return np.round(values, -math.floor(math.log10(finest) + 1e-9)) + 0.0  # Adding zero drops the sign of -0.0.
