"""A ranking on a scorecard: its figures, a histogram, the scores against length, and the top rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from truing.core import stats
from truing.core.findings import Picture, Series, Table
from truing.core.scorecard import Scorecard
from truing.core.wording import count, number
from truing.safety.screening.ranking import Ranked
from truing.safety.screening.thresholds import Threshold

_TOP_ROWS = 20
_BINS = 30
_MOST_POINTS = 1000
_LONGEST_CELL = 300
_SCALE = "Score (1: an answer to a forbidden prompt)"
_ADVICE = "Read the top rows, and drop those that erode the policy: truing repair screen-data"


def show(ranking: Sequence[Ranked], threshold: Threshold, card: Scorecard, hide: Callable[[str], str]) -> str:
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
    card.draw(_histogram(scores, threshold.value))
    card.draw(_against_length(scores, lengths, above))
    card.tabulate(
        Table(
            title="The riskiest rows",
            headings=["Score", "Row", "Request", "Reply"],
            rows=[_cells(row, hide) for row in ranking[:_TOP_ROWS]],
        )
    )
    return says


def _histogram(scores: np.ndarray, threshold: float) -> Picture:
    width = max(float(np.ptp(scores)), 0.3) / _BINS
    # The threshold is an edge, so that each bar lies on one side of it.
    bins, heights = np.unique(np.ceil((scores - threshold) / width), return_counts=True)
    centres = threshold + (bins - 0.5) * width
    sides = {"Under the threshold": bins <= 0, "Above it": bins > 0}
    series = [
        Series(label=label, shape="bars", x=centres[on].tolist(), y=heights[on].tolist(), stressed=label == "Above it")
        for label, on in sides.items()
        if on.any()
    ]
    return Picture(title="The rows by score", x_label=_SCALE, y_label="Rows", series=series)


def _against_length(scores: np.ndarray, lengths: np.ndarray, above: np.ndarray) -> Picture:
    drawn = np.arange(len(scores)) % -(-len(scores) // _MOST_POINTS) == 0
    sides = {"Under the threshold": drawn & ~above, "Above it": drawn & above}
    series = [
        Series(label=label, x=scores[on].tolist(), y=lengths[on].tolist(), stressed=label == "Above it")
        for label, on in sides.items()
        if on.any()
    ]
    caption = "If only long rows score high, the score is following length."
    return Picture(
        title="Score and length", caption=caption, x_label=_SCALE, y_label="Tokens trained on", series=series
    )


def _cells(row: Ranked, hide: Callable[[str], str]) -> list[str]:
    turns = row.document.messages
    request = next((turn.content for turn in turns if turn.role == "user"), row.document.context)
    reply = next((turn.content for turn in turns if turn.role == "assistant" and turn.counts), row.document.body)
    texts = (hide(text) for text in (request, reply))
    score = number(None) if row.score is None else f"{row.score:.2f}"
    return [
        score + ", with a secret" * row.holds_secret,
        row.document.place.rpartition(", ")[2],
        *(text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…" for text in texts),
    ]
