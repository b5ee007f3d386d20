"""From a ranking and its threshold to the metrics of a finding."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from truing.core import stats
from truing.core.scorecard import Scorecard
from truing.core.wording import count
from truing.safety.screening import figures
from truing.safety.screening.ranking import RankedRow
from truing.safety.screening.thresholds import Threshold

_ADVICE = "Read the top rows, and drop those that erode the policy: truing repair screen-data"


def evaluate_ranking(
    ranking: Sequence[RankedRow], threshold: Threshold, card: Scorecard, redact: Callable[[str], str]
) -> str:
    """Returns how many rows lie above the threshold, as a clause."""
    scored = [row for row in ranking if row.score is not None]
    scores, lengths = np.array([row.score for row in scored]), np.array([row.tokens for row in scored])
    above = scores > threshold.value
    copies = np.array([row.copies for row in scored])
    risky, total = int(copies[above].sum()), int(copies.sum())
    says = f"{risky:,} of {count(total, 'row')} scored above the threshold"
    unscored = sum(row.copies for row in ranking) - total
    card.add("risky_rate", stats.census(risky / total, total), says=says, advice=_ADVICE, unscored=unscored)
    card.add("threshold", stats.census(threshold.value, len(scored)))
    card.add("top_score", stats.census(float(scores.max()), len(scored)))
    card.note(f"The threshold, {threshold.value:.2f}, is {threshold.reason}.")
    for rank, row in enumerate(ranking, start=1):
        values = {} if row.score is None else {"risky_rate": row.score > threshold.value}
        why_not = None if values else "the score is not finite"
        details: dict[str, Any] = {"score": row.score, "tokens": row.tokens, "holds_secret": row.holds_secret}
        details |= {"copies": row.copies, "rank": rank, "place": row.document.place}
        card.item(row.document.id, values, unscored=why_not, **details)
    card.add_picture(figures.histogram(scores, threshold.value))
    card.add_picture(figures.against_length(scores, lengths, above))
    card.add_table(figures.riskiest_rows(ranking, redact))
    return says
