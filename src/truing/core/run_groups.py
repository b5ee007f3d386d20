"""A leaderboard entry: one run, or several that differ only in their seed."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, variance

from scipy import special

from truing.core import stats
from truing.core.comparison import paired
from truing.core.evidence import Row
from truing.core.findings import Change, Finding, Metric, Report, worst
from truing.core.fingerprints import fingerprint
from truing.core.run_labels import build_labels, facets_of
from truing.core.runs import RunFolder
from truing.core.scorecard import quantity

Key = tuple[str, str | None]
"""A check, and the step that it came after."""
ErrorTerm = tuple[float, float]
"""A squared standard error, and its degrees of freedom."""


class Entry:
    def __init__(self, label: str, reports: Sequence[Report]) -> None:
        self.label = label
        self.reports = reports
        self.findings: dict[Key, list[tuple[Report, Finding]]] = {}
        self._items: dict[Key, dict[str, Row]] = {}
        for report in reports:
            for finding in report.findings:
                if finding.decides and finding.metrics:
                    self.findings.setdefault((finding.check, finding.after), []).append((report, finding))
        self.metrics = {key: self._pooled(key) for key in self.findings}

    def measured(self, key: Key, name: str) -> list[Metric]:
        """The metric in each run that has a value for it."""
        metrics = (finding.metrics.get(name) for _, finding in self.findings.get(key, ()))
        return [metric for metric in metrics if metric and metric.value is not None]

    def items(self, key: Key) -> dict[str, Row]:
        """Each item's values and weights, averaged over the runs that scored it."""
        if key not in self._items:
            scored: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
            for report, finding in self.findings[key]:
                for id, row in (RunFolder(report.folder).items(finding) if report.folder else {}).items():
                    for name, value in row.get("values", {}).items():
                        scored[id][name].append((value, row.get("weights", {}).get(name, 1.0)))
            self._items[key] = {
                id: {
                    part: {name: fmean(pair[side] for pair in pairs) for name, pairs in values.items()}
                    for side, part in enumerate(("values", "weights"))
                }
                for id, values in scored.items()
            }
        return self._items[key]

    def _pooled(self, key: Key) -> dict[str, Metric]:
        first = {name: metric for _, found in self.findings[key] for name, metric in found.metrics.items()}
        return {name: _pool_seeds(self.measured(key, name) or [metric]) for name, metric in first.items()}


def entries_of(reports: Sequence[Report]) -> tuple[list[Entry], list[str]]:
    """The entries, and the names of what differs between them besides what their labels say."""
    groups: dict[tuple[str, int], list[Report]] = defaultdict(list)
    for report in reports:
        alike, repeat = fingerprint({name: facet.content for name, facet in facets_of(report).items()}), 0
        # The same seed again is no further sample. It may be one endpoint on two days.
        while any(other.settings.get("seed") == report.settings.get("seed") for other in groups[alike, repeat]):
            repeat += 1
        groups[alike, repeat].append(report)
    firsts = [group[0] for group in groups.values()]
    labels, also = build_labels([facets_of(report) for report in firsts], [str(report.folder) for report in firsts])
    return [Entry(label, group) for label, group in zip(labels, groups.values(), strict=True)], also


def change_between(old: Entry, new: Entry, key: Key, name: str) -> Change | None:
    """Paired by item. The spread between each side's seeds is added to the items', with Welch's degrees of freedom."""
    runs = [entry.measured(key, name) for entry in (old, new)]
    if not all(runs) or not all(metric.reliable for metrics in runs for metric in metrics):
        return None
    values = [_values(metrics) for metrics in runs]
    estimate = paired(old.items(key), new.items(key), name, is_share=runs[0][0].unit == "share")
    terms = [(variance(side) / len(side), len(side) - 1) for side in values if len(side) > 1]
    if estimate is None:
        is_exact = all(metric.low == metric.high for metrics in runs for metric in metrics)
        if not is_exact or len(terms) < 2:
            return None
        estimate = stats.Estimate(fmean(values[1]) - fmean(values[0]), min(map(len, values)))
        estimate = _with_error_terms(estimate, terms)
    elif any(square for square, _ in terms) and (interval := estimate.interval()):
        dof = max(1, estimate.n - 1)
        error = (interval[1] - interval[0]) / 2 / _t(dof)
        estimate = _with_error_terms(estimate, [*terms, (error**2, dof)])
    return Change(**quantity(estimate), p_value=estimate.p_value)


def _with_error_terms(estimate: stats.Estimate, terms: Sequence[ErrorTerm]) -> stats.Estimate:
    value, (error, dof) = estimate.value, _combine(terms)
    half_width = error * _t(dof)
    p_value = float(2 * special.stdtr(dof, -abs(value) / error)) if error else float(not value)
    return stats.Estimate(value, estimate.n, lambda *_: (value - half_width, value + half_width), p_value)


def _combine(terms: Sequence[ErrorTerm]) -> tuple[float, float]:
    """The standard error of a sum, and its degrees of freedom by Welch and Satterthwaite."""
    total = sum(square for square, _ in terms)
    inverse = sum((square / total) ** 2 / degrees for square, degrees in terms if square)
    return math.sqrt(total), 1 / inverse if inverse else math.inf


def _pool_seeds(metrics: list[Metric]) -> Metric:
    """The mean. More seeds bring no new items, so a run's own interval does not shrink, and the seeds' is added."""
    if len(metrics) == 1:
        return metrics[0]
    values = _values(metrics)
    mean, between = fmean(values), (variance(values) / len(values), len(values) - 1)

    def half_width(ends: list[float | None]) -> float:
        own = fmean(0 if end is None else end - value for end, value in zip(ends, values, strict=True))
        error, dof = _combine([between, ((own / _t(math.inf)) ** 2, math.inf)])
        return error * _t(dof)

    low, high = mean - half_width([one.low for one in metrics]), mean + half_width([one.high for one in metrics])
    if metrics[0].unit == "share" and 0 <= min(values) <= max(values) <= 1:
        low, high = max(0.0, low), min(1.0, high)
    pooled = {"value": mean, "low": low, "high": high, "n": round(fmean(metric.n for metric in metrics))}
    pooled["reliable"] = all(metric.reliable for metric in metrics)
    return metrics[0].model_copy(update=pooled | {"verdict": worst(metric.verdict for metric in metrics)})


def _values(metrics: list[Metric]) -> list[float]:
    return [metric.value for metric in metrics if metric.value is not None]


def _t(dof: float) -> float:
    return float(special.stdtrit(dof, (1 + stats.CONFIDENCE) / 2))
