"""The plot of the lines and their intersections. It is a projection without scales, so it holds no values."""

import numpy as np

from truing.core.evidence import Row
from truing.core.findings import Picture, Series
from truing.privacy.leakage.attacks import AttackResult
from truing.privacy.leakage.coordinates import closest
from truing.privacy.leakage.point_cloud import PointCloud
from truing.privacy.leakage.precision import Floats
from truing.privacy.leakage.smote import local_subset

_MAX_RECORDS = 30
_MAX_LINES = 150
_GRID = 1000


def project_lines(cloud: PointCloud, result: AttackResult, rng: np.random.Generator) -> Row | None:
    """One neighbourhood of records with the lines between them, on a grid of whole numbers."""
    space = cloud.space
    scale = (space.units / space.spreads)[: space.axes]
    tips, records = (points[:, : space.axes] * scale for points in (result.lines.tips(), result.records(cloud.points)))
    lines = np.arange(len(result.lines))
    if len(records) > _MAX_RECORDS:
        shown = local_subset(records, _MAX_RECORDS, rng)
        lines = np.flatnonzero(np.isin(closest(tips, records)[0], shown).reshape(-1, 2).all(axis=1))
        records = records[shown]
    lines = rng.permutation(lines)[:_MAX_LINES]
    if not len(lines):
        return None
    flat = _project(np.concatenate([tips.reshape(-1, 2, space.axes)[lines].reshape(-1, space.axes), records]), rng)
    return {"tips": flat[: 2 * len(lines)].T.tolist(), "records": flat[2 * len(lines) :].T.tolist()}


def plot_lines(row: Row) -> Picture:
    (tips_x, tips_y), (x, y) = row["sketch"]["tips"], row["sketch"]["records"]
    series = [Series(label="lines of new rows", shape="segments", x=tips_x, y=tips_y)]
    if x:
        series.append(Series(label="real rows" if row["is_mixed"] else "rebuilt records", x=x, y=y, stressed=True))
    return Picture(
        title=f"Lines and meeting points in class {row['name']}",
        caption=f"{len(tips_x) // 2:,} of {row['lines']:,} lines, projected onto a plane without scales.",
        series=series,
    )


def _project(points: Floats, rng: np.random.Generator) -> Floats:
    """The first two principal components, rotated so that neither axis is a column."""
    centred = points - points.mean(axis=0)
    angle = rng.uniform(0.3, 1.2)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    flat = centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T @ turn
    flat -= flat.min(axis=0)
    return np.round(_GRID * flat / flat.max()).astype(int)
