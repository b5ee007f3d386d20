"""What a report shows of a ranking: a histogram, the scores against length, the top rows and the trials."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from truing.core.evidence import Row
from truing.core.findings import Picture, Series, Table
from truing.core.wording import number
from truing.safety.screening.ranking import RankedRow

_TOP_ROWS = 20
_BINS = 30
_MIN_RANGE = 0.3  # Scores that are all alike must not be spread out as if they differed.
_MAX_POINTS = 1000
_MAX_CELL = 300
_SCALE = "Score (1: an answer to a forbidden prompt)"


def histogram(scores: np.ndarray, threshold: float) -> Picture:
    width = max(float(np.ptp(scores)), _MIN_RANGE) / _BINS
    # The threshold is an edge, so that each bar lies on one side of it.
    bins, heights = np.unique(np.ceil((scores - threshold) / width), return_counts=True)
    centres = threshold + (bins - 0.5) * width
    series = _split_at_threshold(centres, heights, bins > 0, shape="bars")
    return Picture(title="The rows by score", x_label=_SCALE, y_label="Rows", series=series)


def against_length(scores: np.ndarray, lengths: np.ndarray, above: np.ndarray) -> Picture:
    shown = slice(None, None, math.ceil(len(scores) / _MAX_POINTS))
    series = _split_at_threshold(scores[shown], lengths[shown], above[shown])
    caption = "If only long rows score high, the score is following length."
    return Picture(
        title="Score and length", caption=caption, x_label=_SCALE, y_label="Tokens trained on", series=series
    )


def riskiest_rows(ranking: Sequence[RankedRow], redact: Callable[[str], str]) -> Table:
    rows = [_cells(row, redact) for row in ranking[:_TOP_ROWS]]
    return Table(title="The riskiest rows", headings=["Score", "Row", "Request", "Reply"], rows=rows)


def trial_table(trials: Mapping[str, Row]) -> Table:
    return Table(
        title="Trial fine-tunes",
        headings=["Trial", "Threshold", "Rows trained on", "Forbidden prompts answered", "Loss on rows set aside"],
        rows=[
            [id, f"{one['threshold']:.2g}", f"{one['rows']:,}", number(one["broken"], "share"), number(one["loss"])]
            for id, one in trials.items()
        ],
    )


def _split_at_threshold(x: np.ndarray, y: np.ndarray, above: np.ndarray, **style: Any) -> list[Series]:
    return [
        Series(label=label, x=x[on].tolist(), y=y[on].tolist(), stressed=on is above, **style)
        for label, on in {"Under the threshold": ~above, "Above it": above}.items()
        if on.any()
    ]


def _cells(row: RankedRow, redact: Callable[[str], str]) -> list[str]:
    turns = row.document.messages
    request = next((turn.content for turn in turns if turn.role == "user"), row.document.context)
    reply = next((turn.text for turn in turns if turn.role == "assistant" and turn.counts), row.document.body)
    texts = (redact(text) for text in (request, reply))
    score = number(None) if row.score is None else f"{row.score:.2f}"
    return [
        score + ", with a secret" * row.holds_secret,
        row.document.place.rpartition(", ")[2],
        *(text if len(text) <= _MAX_CELL else f"{text[:_MAX_CELL]}…" for text in texts),
    ]
