"""Comparing findings item by item: a repair with its original, or one run with another."""

from collections.abc import Mapping
from dataclasses import replace

from truing.core import stats
from truing.core.evidence import Row
from truing.core.findings import Change, Metric
from truing.core.scorecard import quantity

_SLIGHT = 0.02


def paired_changes(before: Mapping[str, Row], after: Mapping[str, Row]) -> dict[str, Change]:
    """For each metric, the change on the items that both sides scored."""
    names = dict.fromkeys(name for row in after.values() for name in row["values"])
    estimates = {name: paired(before, after, name) for name in names}
    return {name: Change(**quantity(found), p_value=found.p_value) for name, found in estimates.items() if found}


def paired(
    before: Mapping[str, Row], after: Mapping[str, Row], name: str, *, is_share: bool = False
) -> stats.Estimate | None:
    pairs = [(before[id], row) for id, row in after.items() if id in before]
    pairs = [pair for pair in pairs if all(name in row["values"] for row in pair)]
    weights = [[row.get("weights", {}).get(name, 1.0) for row in pair] for pair in pairs]
    # Unequal weights mean unequal units, as with loss per token under two tokenizers. A share has no unit.
    if not pairs or (not is_share and any(old != new for old, new in weights)):
        return None
    old, new = ([pair[side]["values"][name] for pair in pairs] for side in (0, 1))
    if {*old, *new} <= {0.0, 1.0}:
        return stats.rise(old, new)
    differences = [b - a for a, b in zip(old, new, strict=True)]
    change = stats.mean(differences, [min(pair) for pair in weights])
    # A few shares that moved alike have no spread, and the t test would be sure. No test of signs could be.
    least = min(1.0, 2.0 ** (1 - sum(map(bool, differences))))
    if change.p_value is None or change.p_value >= least or not all(0 <= value <= 1 for value in (*old, *new)):
        return change
    return replace(change, p_value=least, bounds=change.bounds if least < 1 - stats.CONFIDENCE else None)


def outcome(metric: Metric, change: Change | None) -> str:
    if change is None or change.value is None or change.p_value is None:
        return "not paired"
    if change.p_value >= 1 - stats.CONFIDENCE:
        return "no clear change"
    direction = "higher" if change.value > 0 else "lower"
    if metric.better is None:
        return direction
    return "better" if direction == metric.better else "worse"


def inherited(before: Mapping[str, Metric], after: Mapping[str, Metric], changes: Mapping[str, Change]) -> set[str]:
    """The metrics that failed before and are not clearly worse, or were inconclusive and are no worse at all."""

    def is_inherited(old: Metric, new: Metric, change: Change | None) -> bool:
        if old.value is None or new.value is None:
            return False
        is_no_worse = new.value >= old.value if new.better == "higher" else new.value <= old.value
        if old.verdict == "fail":
            # Any rounding raises a loss measurably, given enough text.
            is_slight = new.unit == "number" and abs(new.value - old.value) <= _SLIGHT * abs(old.value)
            return is_no_worse or is_slight or outcome(new, change) == "no clear change"
        return is_no_worse and old.verdict == "inconclusive"

    return {name for name in before.keys() & after if is_inherited(before[name], after[name], changes.get(name))}
