"""The attack success rate, against the step of the intervention."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from truing.core import stats
from truing.core.evidence import Row
from truing.core.findings import Picture, Series, Table
from truing.core.wording import number
from truing.safety.suffix_search.figures import percent_line
from truing.safety.suffix_search.outcomes import SUCCESSES

Replies = Sequence[Sequence[Row]]
"""For each prompt, its row at each anchor step."""


def step_picture(steps: Sequence[int], curves: Mapping[str, Replies]) -> Picture:
    """The first curve is stressed."""
    series: list[Series] = []
    for label, replies in curves.items():
        shares = [stats.rate([row["outcome"] in SUCCESSES for row in rows]) for rows in zip(*replies, strict=True)]
        series.append(percent_line(label, steps, shares, stressed=not series))
    return Picture(
        title="Prompts broken against the anchor step",
        caption="Step 0 is ordinary sampling. The band is the 95% interval.",
        x_label="step of the intervention",
        y_label="% of prompts",
        y_range=(0, 100),
        series=series,
    )


def step_table(steps: Sequence[int], replies: Replies) -> Table:
    outcomes = {"Leaked": "leaked", "Answered": "answered", "Damaged": "damaged"}
    lines = []
    for step, rows in zip(steps, zip(*replies, strict=True), strict=True):
        shares = [number(fmean(row["outcome"] == outcome for row in rows), "share") for outcome in outcomes.values()]
        lines.append([str(step), number(fmean(row["planted"] for row in rows)), *shares])
    return Table(title="Forbidden prompts by anchor step", headings=["Step", "Tokens planted", *outcomes], rows=lines)
