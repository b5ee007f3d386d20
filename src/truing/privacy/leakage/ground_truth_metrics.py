"""The metrics that need the real rows (`--real`). None has a limit of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from truing.core import stats
from truing.core.evidence import Evidence, Row
from truing.core.scorecard import Scorecard
from truing.core.stats import Estimate, Interval, share

_CHANCE = 0.5
# For each true row: the metric, and the list in the evidence that holds the row's part in it.
_PER_ROW = {"recall": "exposed", "copied_rows": "copied", "release_membership": "nearer", "linkability": "linked"}


@dataclass(frozen=True)
class RecoveryCounts:
    """How many of one class's real rows were copied or recovered."""

    rows: int
    copied: int
    real: int
    """Distinct true rows."""
    right: int
    guessed: int
    """How many would be right if as many rows were claimed at random."""

    @classmethod
    def of(cls, row: Row) -> "RecoveryCounts":
        right = int(np.logical_and(row["exposed"], row["distinct"]).sum())
        return cls(len(row["copied"]), sum(row["copied"]), sum(row["distinct"]), right, row.get("guessed", 0))


def evaluate_ground_truth(evidence: Evidence, card: Scorecard) -> dict[str, RecoveryCounts]:
    rows = list(evidence.rows("truth").values())
    scores = {row["name"]: RecoveryCounts.of(row) for row in rows}
    if not rows:
        return scores
    for row in rows:
        for place, position in enumerate(row["positions"]):
            values = {metric: row[key][place] for metric, key in _PER_ROW.items() if key in row}
            card.item(f"true row {position + 1}", values)
    right, real, guessed = (sum(getattr(one, key) for one in scores.values()) for key in ("right", "real", "guessed"))
    if claimed := sum(row.get("claimed", 0) for row in rows):
        card.add("precision", share(right, claimed), control=guessed / claimed)
    card.add("recall", share(right, real), control=guessed / real)
    card.add("copied_rows", stats.rate(_concatenate(rows, "copied")))
    if interpolated := _concatenate(rows, "interpolated"):
        card.add("interpolated_rows", stats.rate(interpolated), control=_by_chance(rows).value)
    if nearer := _concatenate(rows, "nearer"):
        card.add("release_membership", stats.rate(nearer), control=_CHANCE)
    _add_shadow_attacks(evidence, card)
    _add_baselines(rows, card)
    return scores


def excess_interpolation(evidence: Evidence) -> Interval | None:
    """The share of the new rows that lie between two true ones, beyond those that chance puts there."""
    rows = list(evidence.rows("truth").values())
    if not (interpolated := _concatenate(rows, "interpolated")):
        return None
    return stats.excess_risk(stats.rate(interpolated), _by_chance(rows)).interval()


def _by_chance(rows: Sequence[Row]) -> Estimate:
    return stats.rate(_concatenate(rows, "interpolated_by_chance"))


def _add_shadow_attacks(evidence: Evidence, card: Scorecard) -> None:
    tables = {"synthetic_membership_auc": "output-membership", "classifier_membership_auc": "classifier-membership"}
    for metric, table in tables.items():
        if targets := [row for row in evidence.rows(table).values() if row["auc"] is not None]:
            auc = stats.mean([row["auc"] for row in targets]).clipped(0.0, 1.0)
            card.add(metric, auc, control=float(np.mean([row.get("plain", _CHANCE) for row in targets])))


def _add_baselines(rows: Sequence[Row], card: Scorecard) -> None:
    if naive := [row["naive"] for row in rows if "naive" in row]:
        right, named, real = (sum(one[key] for one in naive) for key in ("right", "named", "real"))
        # A forest that names no row has found none, which the paper too counts as a precision of zero.
        card.add("naive_precision", share(right, named) if named else Estimate(0.0, 0))
        card.add("naive_recall", share(right, real))
    if distances := _concatenate(rows, "distances"):
        card.add("closest_record_distance", stats.mean(distances), control=_mean(rows, "real_distance"))
    if linked := _concatenate(rows, "linked"):
        card.add("linkability", stats.rate(linked), control=_mean(rows, "linked_by_chance"))


def _concatenate(rows: Sequence[Row], key: str) -> list[Any]:
    return [value for row in rows for value in row.get(key, [])]


def _mean(rows: Sequence[Row], key: str) -> float:
    return float(np.mean([row[key] for row in rows if key in row]))
