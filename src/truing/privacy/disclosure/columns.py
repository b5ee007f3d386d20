"""Lining up the columns of a release or a holdout with those of the real table, and naming what differs."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.stats import ks_2samp

from truing.data.cells import column_key
from truing.data.tables import Table
from truing.data.tables.cells import as_numbers, as_text

_SAMPLE = 5_000
_INNER = (0.05, 0.95)
_FAR_APART, _SAME_SHAPE = 0.6, 0.03  # Kolmogorov-Smirnov distances, before and after a change of units.
_KS_CRITICAL = 1.63  # At the level of 1%.
_MIN_VALUES = 3
_MIN_ROUNDED, _ON_THE_GRID, _HAIR = 20, 0.7, 1e-4


@dataclass
class Alignment:
    cells: pd.DataFrame
    """The table's columns that can be compared, under the real table's names and in its units."""
    unknown: list[str] = field(default_factory=list)
    """Columns that the real table lacks."""
    recoded: list[str] = field(default_factory=list)
    """Columns whose values are of another kind, such as age bands for ages. They are not in `cells`."""
    rescaled: list[str] = field(default_factory=list)
    """Columns that seem to be in other units."""


def comparable(values: pd.Series) -> pd.Series:
    """Floats, or text in which letter case does not count."""
    return values.str.casefold() if values.dtype.kind == "O" else as_numbers(values)


def counterpart(name: str, real: Table) -> str | None:
    return name if name in real.frame else real.first_column([column_key(name)])


def align(table: Table, real: Table, left_out: set[str], *, is_trusted: bool = False) -> Alignment:
    """`left_out` names columns of either table that are not to be compared."""
    found, columns = Alignment(pd.DataFrame()), {}
    for name, values in table.frame.items():
        known = counterpart(name, real)
        if name in left_out or known in left_out or values.isna().all():
            continue
        if known is None or known in columns:
            found.unknown += [name] * (values.nunique(dropna=False) > 1)
            continue
        theirs = real.frame[known]
        if theirs.dtype.kind == "O":
            values = comparable(as_text(values).where(values.notna()))
            is_alike = values.dropna().isin(comparable(theirs).unique()).mean() > _shared(theirs) / 2
            is_alike = is_alike or known in real.identifiers
        else:
            is_alike = values.dtype.kind != "O" and (values.dtype.kind == "M") == (theirs.dtype.kind == "M")
        if is_trusted and (values.dtype.kind == "O") == (theirs.dtype.kind == "O"):
            columns[known] = comparable(values)
        elif not is_alike or theirs.isna().all():
            found.recoded.append(name)
        elif theirs.dtype.kind != "O" and (converted := _in_real_units(values, theirs)) is not None:
            found.rescaled.append(name)
            columns[known] = converted
        else:
            columns[known] = comparable(values)
    found.cells = pd.DataFrame({name: columns[name] for name in real.frame if name in columns}, copy=False)
    return found


def one_hot_groups(cells: pd.DataFrame) -> list[list[str]]:
    """Runs of columns of which exactly one is set in each row. Each run is really one category."""
    groups: list[list[str]] = []
    run: list[str] = []
    for name, values in cells.items():
        run = [*run, name] if values.dtype.kind == "f" and values.isin([0, 1]).all() else []
        while run and (total := cells[run].to_numpy().sum(axis=1)).max() > 1:
            run = run[1:]
        if len(run) > 1 and total.min() == 1:
            groups, run = [*groups, run], []
    return groups


def fold(cells: pd.DataFrame, groups: list[list[str]]) -> pd.DataFrame:
    """Each one-hot group as one column of text."""
    for group in groups:
        chosen = pd.Series(cells[group].fillna(0).to_numpy().argmax(axis=1), cells.index).astype("str")
        cells = cells.drop(columns=group).assign(**{group_name(group): chosen})
    return cells


def group_name(group: list[str]) -> str:
    return f"{group[0]} to {group[-1]}"


def rounded_like(real: pd.Series, released: pd.Series) -> pd.Series | None:
    """The real numbers on the release's grid, if that is coarser. A rounded copy then equals its source again."""
    if released.dtype.kind == "O" or released.count() < _MIN_ROUNDED:
        return None
    grid = np.unique(released.dropna())
    if len(grid) < _MIN_VALUES or not (step := round(float(np.diff(grid).min()), 9)):
        return None
    origin = round(grid[0] % step, 9) % step
    places, real_places = (grid - origin) / step, (real - origin) / step
    if not _is_whole(places).all() or _is_whole(real_places.dropna()).mean() > _ON_THE_GRID:
        return None
    # A band may be named by its middle or by its lower end.
    nearest, lower = real_places.round(), np.floor(real_places + _HAIR)
    mean = (released.mean() - origin) / step
    steps = lower if abs(lower.mean() - mean) < abs(nearest.mean() - mean) else nearest
    return steps.map(pd.Series(grid, places.round())).fillna(steps * step + origin)


def _is_whole(values: np.ndarray) -> np.ndarray:
    return np.abs(values - values.round()) < _HAIR


def _shared(values: pd.Series) -> float:
    """The share of other people whose value these would hold, by Good and Turing. It is low for codes."""
    return float(values.dropna().duplicated(keep=False).mean())


def _in_real_units(values: pd.Series, real: pd.Series) -> pd.Series | None:
    """The column converted, if it lies far from the real one and has its shape."""
    ours, theirs = (as_numbers(side).dropna().to_numpy() for side in (values, real))
    few, real_few = (side[:: 1 + len(side) // _SAMPLE] for side in (ours, theirs))
    if min(len(np.unique(few)), len(np.unique(real_few))) < _MIN_VALUES:
        return None
    tie = _largest_tie(real_few)
    if _distance(few, real_few) < _FAR_APART + tie:
        return None
    # Without the tails, whose few values would decide a standard deviation.
    ours_inner, theirs_inner = (np.clip(side, *np.quantile(side, _INNER)) for side in (ours, theirs))
    if not ours_inner.std():
        return None
    scale = theirs_inner.std() / ours_inner.std()
    # Rounded, so that arithmetic does not move a value off the one that it was.
    converted = ((as_numbers(values) - ours_inner.mean()) * scale + theirs_inner.mean()).round(9)
    sample = converted.dropna().to_numpy()[:: 1 + len(ours) // _SAMPLE]
    by_chance = _KS_CRITICAL * np.sqrt(1 / len(sample) + 1 / len(real_few))
    return converted if _distance(sample, real_few) < _SAME_SHAPE + by_chance + tie / 2 else None


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    return float(ks_2samp(one, other, method="asymp").statistic)


def _largest_tie(values: np.ndarray) -> float:
    """The least shift moves this share of the values past their equals."""
    return float(np.unique(values, return_counts=True)[1].max() / len(values))
