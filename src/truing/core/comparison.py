"""Comparing findings item by item: a repair with its original, or one run with another."""

from collections.abc import Mapping, Sequence

from truing.core import stats
from truing.core.errors import InputError
from truing.core.evidence import Row
from truing.core.findings import FORMAT, Change, Finding, Metric, Record, Report, Verdict
from truing.core.runs import RunFolder
from truing.core.scorecard import quantity


class Difference(Record):
    """One metric of one run beside the first run's. `change` is None where they share no items."""

    run: str
    check: str
    after: str | None
    metric: str
    reference: Metric
    measured: Metric
    change: Change | None
    outcome: str


class Comparison(Record):
    format: int = FORMAT
    reference: str
    verdicts: dict[str, Verdict]
    differences: list[Difference]
    notes: list[str]


def paired_changes(before: Mapping[str, Row], after: Mapping[str, Row]) -> dict[str, Change]:
    """For each metric, the change on the items that both sides scored."""
    changes = {}
    for name in dict.fromkeys(name for row in after.values() for name in row["values"]):
        shared = [id for id, row in after.items() if name in row["values"] and id in before]
        pairs = [(before[id], after[id]) for id in shared if name in before[id]["values"]]
        weights = [[row.get("weights", {}).get(name, 1.0) for row in pair] for pair in pairs]
        # Unequal weights mean unequal units, as with loss per token under two tokenizers.
        if not pairs or any(old != new for old, new in weights):
            continue
        old, new = ([pair[side]["values"][name] for pair in pairs] for side in (0, 1))
        if {*old, *new} <= {0.0, 1.0}:
            estimate = stats.rise(old, new)
        else:
            estimate = stats.mean([b - a for a, b in zip(old, new, strict=True)], [pair[0] for pair in weights])
        changes[name] = Change(**quantity(estimate), p_value=estimate.p_value)
    return changes


def outcome(metric: Metric, change: Change | None) -> str:
    if change is None or change.value is None or change.p_value is None:
        return "not paired"
    if change.p_value >= 1 - stats.CONFIDENCE:
        return "no clear change"
    direction = "higher" if change.value > 0 else "lower"
    if metric.better is None:
        return direction
    return "better" if direction == metric.better else "worse"


def compare_reports(reports: Sequence[Report]) -> Comparison:
    """Each run against the first. P-values are corrected, by Holm's method, for all the comparisons made."""
    reference, *others = reports
    known = _deciding(reference)
    pairs: list[tuple[Report, Finding, str, Metric, Change | None]] = []
    notes = []
    for report in others:
        for key, finding in _deciding(report).items():
            if key not in known:
                where = f" after {finding.after}" if finding.after else ""
                notes.append(f"{report.folder} has {finding.check}{where}, and {reference.folder} does not.")
                continue
            changes = paired_changes(_items(reference, known[key]), _items(report, finding))
            pairs += [
                (report, finding, name, known[key].metrics[name], changes.get(name))
                for name, metric in finding.metrics.items()
                if name in known[key].metrics and metric.unit != "share_change"
            ]
    if not pairs:
        raise InputError("These runs share no check and step. Compare runs of the same checks, with the same --after.")
    tested = {
        index: change.p_value for index, (*_, change) in enumerate(pairs) if change and change.p_value is not None
    }
    corrected = dict(zip(tested, stats.holm(list(tested.values())), strict=True))
    differences = []
    for index, (report, finding, name, old, change) in enumerate(pairs):
        change = change.model_copy(update={"p_value": corrected.get(index)}) if change else None
        differences.append(
            Difference(
                run=str(report.folder),
                check=finding.check,
                after=finding.after,
                metric=name,
                reference=old,
                measured=finding.metrics[name],
                change=change,
                outcome=outcome(old, change),
            )
        )
    verdicts = {str(report.folder): report.verdict for report in reports}
    return Comparison(reference=str(reference.folder), verdicts=verdicts, differences=differences, notes=notes)


def _deciding(report: Report) -> dict[tuple[str, str | None], Finding]:
    return {(finding.check, finding.after): finding for finding in report.findings if finding.decides}


def _items(report: Report, finding: Finding) -> dict[str, Row]:
    return RunFolder(report.folder).items(finding) if report.folder else {}
