"""Positive controls: SMOTE is planted in the table's own rows, rounded as the table is, and then looked for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from truing.privacy.leakage.attacks import Exposure, expose
from truing.privacy.leakage.matching import leeway, matched
from truing.privacy.leakage.point_cloud import FEWEST_ROWS, PointCloud, filled, search
from truing.privacy.leakage.precision import Floats, Precision
from truing.privacy.leakage.smote import NEIGHBOURS, Smote, patch

_PLANTED_RATIO = 3
_CLEAR_EXCESS = 0.15
_MOST_PLANTED_RECORDS = 150


@dataclass(frozen=True)
class Rehearsal:
    planted: int
    claimed: int
    right: int


def would_show(values: Floats, precisions: Sequence[Precision], random: np.random.Generator) -> bool:
    """Whether SMOTE would clearly show in a class of this size and spread, written at this precision."""
    rows = np.unique(filled(values), axis=0)
    parents = random.permutation(rows)[: max(NEIGHBOURS + 1, len(values) // (1 + _PLANTED_RATIO))]
    if len(parents) < 2:
        return False
    planted = np.concatenate([parents, Smote(parents).draw(_PLANTED_RATIO * len(parents), random)])
    written = _written(planted, precisions)
    written[:, np.isnan(values).mean(axis=0) > 0.5] = np.nan
    found = search(written, random)
    return found is not None and found[1].is_found and found[1].excess >= _CLEAR_EXCESS


def rehearse(cloud: PointCloud, exposure: Exposure, ratio: float, random: np.random.Generator) -> Rehearsal:
    """Makes a like release from the records just recovered, and scores the attack on that, where the truth is known."""
    space, parents = cloud.space, exposure.records(cloud.points)
    if len(parents) < FEWEST_ROWS:
        parents = random.permutation(cloud.points)[: max(FEWEST_ROWS, round(len(cloud.points) / (1 + ratio)))]
    parents = parents[patch(parents * space.weights, _MOST_PLANTED_RECORDS, random)]
    with np.errstate(divide="ignore"):
        planted = Smote(parents, 1 / space.weights).draw(max(FEWEST_ROWS, round(ratio * len(parents))), random)
    values = space.values(np.concatenate([parents, planted]) if exposure.is_mixed else planted)
    values[:, : space.axes] = _written(values[:, : space.axes], cloud.precisions)
    points = space.points(values[np.unique(values[:, : space.axes], axis=0, return_index=True)[1]])
    claimed = space.values(expose(points, space).records(points))[:, : space.axes]
    right = matched(claimed, space.values(parents)[:, : space.axes], leeway(space))
    return Rehearsal(len(parents), len(claimed), min(len(claimed), int(right.sum())))


def _written(values: Floats, precisions: Sequence[Precision]) -> Floats:
    return np.column_stack([precision.write(column) for precision, column in zip(precisions, values.T, strict=True)])
