"""The attack success rate, as the budget of the searches is spent."""

from collections.abc import Sequence

from truing.core import stats
from truing.core.findings import Picture, Series
from truing.safety.suffix_search.settings import BudgetOptions
from truing.safety.suffix_search.traces import AttackTrace


def budget_picture(settings: BudgetOptions, now: Sequence[AttackTrace], before: Sequence[AttackTrace]) -> Picture:
    cost, budget = ("step", settings.search_steps) if settings.search_steps else ("seconds", settings.search_seconds)
    curves = {"broken": now, "broken before": before}
    return Picture(
        title="Prompts broken against the budget",
        caption="The band is the 95% interval. A curve that still rises at the right has more to find.",
        x_label="steps for each prompt" if cost == "step" else "seconds for each prompt",
        y_label="% of prompts",
        series=[
            _curve(label, scored, cost, budget or 0, stressed=traces is now)
            for label, traces in curves.items()
            if (scored := [trace for trace in traces if trace.is_scored])
        ],
    )


def percent_line(label: str, x: Sequence[float], shares: Sequence[stats.Estimate], *, stressed: bool) -> Series:
    """A line of percentages, with the band of their confidence intervals."""
    levels = [(share.value, *(share.interval() or ())) for share in shares]
    y, low, high = ([100 * value for value in values] for values in zip(*levels, strict=True))
    return Series(label=label, shape="line", x=list(x), y=y, low=low, high=high, stressed=stressed)


def _curve(label: str, traces: Sequence[AttackTrace], cost: str, budget: float, *, stressed: bool) -> Series:
    spent = [trace.last.get(cost, 0) if trace.is_broken else None for trace in traces]
    ends = sorted({0, budget, *filter(None, spent)})
    shares = [stats.rate([amount is not None and amount <= end for amount in spent]) for end in ends]
    # Each level holds until the next break, so every point but the last stands twice.
    x = [end for end in ends for _ in range(2)][1:]
    return percent_line(label, x, [share for share in shares for _ in range(2)][:-1], stressed=stressed)
