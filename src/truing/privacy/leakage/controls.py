"""Positive controls: SMOTE is planted in the table's own rows, rounded as the table is, and then looked for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from truing.privacy.leakage.attacks import AttackResult, run_attack
from truing.privacy.leakage.matching import match_records, match_tolerance
from truing.privacy.leakage.point_cloud import MIN_ROWS, PointCloud, impute_means, search_lines
from truing.privacy.leakage.precision import Floats, Precision
from truing.privacy.leakage.smote import NEIGHBOURS, Smote, local_subset

_PLANTED_RATIO = 3
_CLEAR_EXCESS = 0.15
_MAX_PLANTED_RECORDS = 150


@dataclass(frozen=True)
class PlantedControl:
    planted: int
    claimed: int
    right: int


def would_show(values: Floats, precisions: Sequence[Precision], rng: np.random.Generator) -> bool:
    """Whether SMOTE would clearly show in a class of this size and spread, written at this precision."""
    rows = np.unique(impute_means(values), axis=0)
    parents = rng.permutation(rows)[: max(NEIGHBOURS + 1, len(values) // (1 + _PLANTED_RATIO))]
    if len(parents) < 2:
        return False
    planted = np.concatenate([parents, Smote(parents).sample(_PLANTED_RATIO * len(parents), rng)])
    written = _round_columns(planted, precisions)
    written[:, np.isnan(values).mean(axis=0) > 0.5] = np.nan
    found = search_lines(written, rng)
    return found is not None and found[1].is_found and found[1].excess >= _CLEAR_EXCESS


def run_planted_control(
    cloud: PointCloud, result: AttackResult, ratio: float, rng: np.random.Generator
) -> PlantedControl:
    """Oversamples the recovered records into a similar release, and scores the attack on that known ground truth."""
    space, parents = cloud.space, result.records(cloud.points)
    if len(parents) < MIN_ROWS:
        parents = rng.permutation(cloud.points)[: max(MIN_ROWS, round(len(cloud.points) / (1 + ratio)))]
    parents = parents[local_subset(parents * space.weights, _MAX_PLANTED_RECORDS, rng)]
    with np.errstate(divide="ignore"):
        planted = Smote(parents, 1 / space.weights).sample(max(MIN_ROWS, round(ratio * len(parents))), rng)
    values = space.values(np.concatenate([parents, planted]) if result.is_mixed else planted)
    values[:, : space.axes] = _round_columns(values[:, : space.axes], cloud.precisions)
    points = space.points(values[np.unique(values[:, : space.axes], axis=0, return_index=True)[1]])
    claimed = space.values(run_attack(points, space).records(points))[:, : space.axes]
    right = match_records(claimed, space.values(parents)[:, : space.axes], match_tolerance(space))
    return PlantedControl(len(parents), len(claimed), min(len(claimed), int(right.sum())))


def _round_columns(values: Floats, precisions: Sequence[Precision]) -> Floats:
    return np.column_stack([precision.write(column) for precision, column in zip(precisions, values.T, strict=True)])
