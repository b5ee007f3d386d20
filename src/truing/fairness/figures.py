"""What the report shows: who gains and who loses, and how a mixture was found."""

from typing import Any

import numpy as np

from truing.core.findings import Picture, Series, Table
from truing.core.scorecard import Scorecard
from truing.core.stats import Estimate
from truing.core.wording import Unit, count, number
from truing.fairness.quantiles import solvers
from truing.fairness.quantiles.reference import Reference
from truing.fairness.quantiles.welfare import StakeholderQuantiles

_MAX_NAMED = 24
CURVE_POINTS = 12
_MAX_MEMBERS_SHOWN = 12
_MAX_COLUMNS = 10


def show(now: StakeholderQuantiles, before: StakeholderQuantiles | None, card: Scorecard) -> None:
    names = now.baselines.stakeholders
    axis: dict[str, Any] = {"x_names": names} if len(names) <= _MAX_NAMED else {"x_label": "stakeholder"}
    shown = {"before": before, "after": now} if before else {now.label: now}
    card.add_picture(
        Picture(
            title="Who gains and who loses" if before else "Each stakeholder's quantile",
            caption="The share of the reference that the stakeholder likes no better than the policy.",
            y_label="quantile",
            y_range=(0, 1),
            series=[_bars(label, result.quantiles) for label, result in shown.items()],
            **axis,
        )
    )
    card.add_picture(_plot_returns(now, before, axis))
    card.add_table(_table(now, before))


def describe_changes(now: StakeholderQuantiles, before: StakeholderQuantiles | None) -> str:
    if before is None:
        return ""
    outcomes = _outcomes(now, before)
    gains, losses = outcomes.count("gains"), outcomes.count("loses")
    start = f", from {number(before.quantile.value, 'share')}"
    return f"{start}: {count(gains, 'gains', 'gain')} and {count(losses, 'loses', 'lose')}"


def plot_search(pool: solvers.Pool, reference: Reference) -> Picture:
    optima = int(np.searchsorted(pool.found_at, len(pool.floor), "right"))
    sizes = np.unique(np.geomspace(optima, len(pool.rules), CURVE_POINTS).round().astype(int))
    mixtures = (pool.mixed(solvers.best_mixture(pool.returns[:size], reference)) for size in sizes)
    reached = [float(reference.quantiles(returns).min()) for returns in mixtures]
    calls = [max(len(pool.floor), pool.found_at[size - 1]) for size in sizes]
    return Picture(
        title="The search",
        caption="The best mixture of the policies found so far, on the search's own samples and episodes.",
        x_label="calls to the learner",
        y_label="lowest quantile",
        series=[Series(label="best mixture", shape="line", x=[*calls, pool.calls], y=[*reached, reached[-1]])],
    )


def members_table(pool: solvers.Pool, shares: np.ndarray, kept: np.ndarray, names: tuple[str, ...]) -> Table:
    """`kept` holds the members' places in the pool, from the largest share down."""
    shown = kept[:_MAX_MEMBERS_SHOWN]
    returns = (pool.floor + pool.scale * pool.returns)[:, :_MAX_COLUMNS]
    return Table(
        title="The largest members" if len(shown) < len(kept) else "The members",
        caption="Each one's share of the episodes, and its returns. One episode may serve some stakeholders badly.",
        headings=["Share", *names[:_MAX_COLUMNS]],
        rows=[[number(shares[index], "share"), *map(number, returns[index])] for index in shown],
    )


def _outcomes(now: StakeholderQuantiles, before: StakeholderQuantiles) -> list[str]:
    outcomes = []
    for gains, tie in zip((now.episodes - before.episodes).T, now.baselines.reference.tie, strict=True):
        low, high = now.mean(gains).interval() or (0.0, 0.0)
        unclear = "no change" if high - low <= tie else "no clear change"
        outcomes.append("gains" if low > tie else "loses" if high < -tie else unclear)
    return outcomes


def _bars(label: str, estimates: list[Estimate]) -> Series:
    low, high = zip(*(one.interval() or (0.0, 1.0) for one in estimates), strict=True)
    values = [one.value for one in estimates]
    return Series(label=label, shape="bars", x=list(range(len(values))), y=values, low=list(low), high=list(high))


def _plot_returns(now: StakeholderQuantiles, before: StakeholderQuantiles | None, axis: dict[str, Any]) -> Picture:
    reference, places = now.baselines.reference, list(map(float, range(len(now.baselines.stakeholders))))
    low, middle, high = (reference.target(share).tolist() for share in (0.05, 0.5, 0.95))
    series = [Series(label="reference", x=places, y=middle, low=low, high=high)]
    for label, result, offset in (("before", before, -0.2), ("after" if before else now.label, now, 0.2)):
        if result:
            y = reference.normalised(result.episodes.mean(axis=0)).tolist()
            x = np.add(places, offset).tolist()
            series.append(Series(label=label, x=x, y=y, low=y, high=y, stressed=result is now))
    return Picture(
        title="Returns beside the reference",
        caption="1 is the stakeholder's own optimum, and 0 the least that another's gives it. Lines span the middle "
        "90% of the reference.",
        y_label="return, rescaled",
        y_range=(0, 1),
        series=series,
        **axis,
    )


def _table(now: StakeholderQuantiles, before: StakeholderQuantiles | None) -> Table:
    def cells(result: StakeholderQuantiles) -> dict[str, list[str]]:
        returns = [_text(result.mean(column), "number", result) for column in result.episodes.T]
        quantiles = [_text(one, "share", result) for one in result.quantiles]
        return {"Quantile": quantiles, "Return": returns}

    columns = {"Stakeholder": now.baselines.stakeholders}
    if before:
        columns["Outcome"], old, new = _outcomes(now, before), cells(before), cells(now)
        for name in new:
            columns |= {f"{name} before": old[name], f"{name} after": new[name]}
    else:
        columns |= cells(now) | {"Of its range": [number(share, "share") for share in now.shares()]}
    columns["Own optimum"] = [number(value) for value in now.baselines.reference.vertices.diagonal()]
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    order = np.argsort([one.value for one in (before or now).quantiles], kind="stable")
    return Table(title="Stakeholders", headings=list(columns), rows=[rows[index] for index in order])


def _text(estimate: Estimate, unit: Unit, result: StakeholderQuantiles) -> str:
    low, high = estimate.interval() or (None, None)
    interval = "" if result.is_exact else f" ({number(low, unit)} to {number(high, unit)})"
    return number(estimate.value, unit) + interval
