"""Regression tests against a baseline: an accepted earlier run, than which a later one must not be worse."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from truing.core.comparison import paired
from truing.core.errors import InputError
from truing.core.evidence import Row
from truing.core.findings import SHIPPED, Finding, Limit, Metric, Report
from truing.core.runs import RunFolder
from truing.core.scorecard import MAX_UNSCORED, Scorecard
from truing.core.stats import CONFIDENCE
from truing.core.wording import count, listed, number

_ADVICE = "Read the evidence of both runs. To accept the change, make this run the baseline, or widen the tolerance."


@dataclass(frozen=True)
class BaselineFinding:
    metrics: dict[str, Metric]
    items: dict[str, Row]


@dataclass(frozen=True)
class Baseline:
    findings: dict[str, dict[str, BaselineFinding]]
    """By check, and then by step, which is empty for the unchanged subject."""
    measured: Sequence[tuple[str, str | None]] = ()
    """The check and step of each finding there, also of checks that this run lacks."""
    revisions: Mapping[str, int] = field(default_factory=dict, compare=False)

    def evaluate(self, check: str, after: str | None, card: Scorecard, tolerances: Mapping[str, float]) -> None:
        """A watched metric fails once it is clearly worse. With a tolerance it must also be shown to be within that."""
        steps = self.findings.get(check, {})
        # A baseline that had no original measured its own shipped file as the unchanged subject.
        accepted = steps.get(after or "") or (steps.get("") if after == SHIPPED else None)
        if accepted is None:
            card.note("The baseline has no such finding.")
            if tolerances:
                card.doubt("it has a tolerance, and the baseline did not measure it", "Make a new baseline that does.")
            return
        # A check's metrics overlap, so one that was left at no tolerance would undo the tolerance of another.
        watched = [name for name, one in card.metrics.items() if (name in tolerances if tolerances else _is_main(one))]
        comparable = [name for name in watched if _has_value(card.metrics[name], accepted.metrics.get(name))]
        for name in (name for name in tolerances if name in card.metrics and name not in comparable):
            card.doubt(f"{name} has a tolerance, and one of the two runs has no value for it", "Make a new baseline.")
        for name in watched:
            _doubt_lost_items(name, accepted, card)
        for name in comparable:
            _compare_metric(name, accepted, card, tolerances.get(name), tests=len(comparable))
        if comparable:
            card.note(f"Compared with the baseline on {count(len(comparable), 'metric')}.")
        main = (name for name, one in accepted.metrics.items() if _is_main(one) and _has_value(one))
        if lost := [name for name in main if not _has_value(card.metrics.get(name))]:
            card.note(f"The baseline has a value for {listed(lost)}, and this run has none to compare.")

    def revised_since(self, revisions: Mapping[str, int]) -> list[str]:
        """A note on what this release measures in another way than the baseline's did."""
        names = listed([name for name, number in revisions.items() if number != self.revisions.get(name, 1)])
        note = f"An earlier release of the {names} measured the baseline, which may explain a change. Make a new one."
        return [note] if names else []

    def left_out(self, findings: Sequence[Finding]) -> list[str]:
        """A note on what the baseline measured and these findings do not."""
        now = {(found.check, found.after) for found in findings}
        names = [check + f" ({after})" * bool(after) for check, after in self.measured if (check, after) not in now]
        return [f"The baseline also measured {listed(names)}, which this run did not."] if names else []


def read_baseline(report: Report, checks: Sequence[str]) -> Baseline:
    folder, findings = RunFolder(report.folder or Path()), defaultdict[str, dict[str, BaselineFinding]](dict)
    for found in (found for found in report.findings if _was_measured(found) and found.check in checks):
        findings[found.check][found.after or ""] = BaselineFinding(found.metrics, folder.items(found))
    if not findings:
        raise InputError(f"--baseline: {folder.path} did not run {listed(checks, ' or ')}. Give a run that did.")
    measured = [(found.check, found.after) for found in report.findings if _was_measured(found)]
    revisions = report.settings.get("revisions")
    return Baseline(dict(findings), measured, revisions if isinstance(revisions, dict) else {})


def _doubt_lost_items(name: str, accepted: BaselineFinding, card: Scorecard) -> None:
    """An item that can no longer be scored drops out of its pair, and so would hide the change."""
    rows = [card.items[id] for id, row in accepted.items.items() if name in row["values"] and id in card.items]
    lost = sum("unscored" in row and name not in row["values"] for row in rows)
    if lost > MAX_UNSCORED * len(rows):
        card.doubt(
            f"{lost} of the {count(len(rows), 'item')} that the baseline scored for {name} can no longer be scored",
            "Read the evidence, which gives each reason.",
        )


def _compare_metric(name: str, accepted: BaselineFinding, card: Scorecard, tolerance: float | None, tests: int) -> None:
    now, then = card.metrics[name], accepted.metrics[name]
    sign = 1 if now.better == "lower" else -1
    says = f"{now.label} went from {number(then.value, now.unit)} in the baseline to {number(now.value, now.unit)}"
    change = paired(accepted.items, card.items, name)
    # Pairs speak for the metric only if they are most of its items. Otherwise the runs asked different things.
    if change and 2 * change.n > max(_count_items_with(accepted.items, name), _count_items_with(card.items, name)):
        sure = change.interval(1 - (1 - CONFIDENCE) / (tests * card.steps_tried))
        likely = change.interval()
    else:
        if _count_items_with(card.items, name):  # A metric with no value for each item is never paired.
            card.note(f"The two runs share few items for {name}, so their intervals were compared.")
        sure = likely = _widest_difference(now, then)
    allowed = Limit(max=tolerance or 0) if sign > 0 else Limit(min=-(tolerance or 0))
    if tolerance is not None:
        says += f" (tolerance: {number(tolerance, now.unit)})"
    if sure and allowed.is_broken(*sure):
        card.fail(says, _ADVICE, metric=name)
    elif tolerance is not None and likely and allowed.holds(*likely):
        card.confirm()
    elif tolerance is not None:
        card.doubt(f"{says}, and these items cannot settle that", "Test more items, or widen the tolerance.")


def _widest_difference(now: Metric, then: Metric) -> tuple[float, float] | None:
    if now.low is None or now.high is None or then.low is None or then.high is None:
        return None
    return now.low - then.high, now.high - then.low


def _count_items_with(items: Mapping[str, Row], name: str) -> int:
    return sum(name in row["values"] for row in items.values())


def _was_measured(finding: Finding) -> bool:
    return finding.decides and finding.verdict != "skipped"


def _is_main(metric: Metric) -> bool:
    return metric.better is not None and (metric.headline or metric.limit is not None)


def _has_value(*metrics: Metric | None) -> bool:
    return all(metric and metric.value is not None and metric.reliable for metric in metrics)
