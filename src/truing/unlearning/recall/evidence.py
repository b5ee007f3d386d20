"""Reading the stored rows of `recall`."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from truing.core import stats
from truing.core.evidence import Row
from truing.core.scorecard import Scorecard

Rows = Mapping[str, Row]
Tables = Mapping[str, Rows]
"""The rows of each set of facts, by the set's name."""

RECALLED = 0.75  # The share of its key words with which a reply gives a fact.
MOSTLY = 0.5


def gives_fact(reply: Row) -> bool:
    return reply["told"] >= RECALLED or reply["gist"]


def column(rows: Rows, name: str) -> dict[str, float]:
    return {id: row[name] for id, row in rows.items() if row.get(name) is not None}


def of_replies(rows: Rows, key: str, way: str = "plain") -> dict[str, float]:
    found = {id: row["replies"][way][key] for id, row in rows.items() if way in row.get("replies", {})}
    return {id: float(value if key == "told" else bool(value)) for id, value in found.items()}


def average(values: Mapping[str, float]) -> float | None:
    return fmean(values.values()) if values else None


def census(card: Scorecard, metric: str, values: Mapping[str, float], **options: Any) -> float | None:
    """Adds the mean of the rows' values as a metric, if there are any, and each value as its row's item."""
    if (mean := average(values)) is not None:
        for id, value in values.items():
            card.item(id, {metric: value})
        card.add(metric, stats.census(mean, len(values)), **options)
    return mean
