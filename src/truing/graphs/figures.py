"""The sweep as heat maps, curves and tables."""

from collections.abc import Callable, Sequence

import numpy as np

from truing.core.findings import Metric, Picture, Series, Table
from truing.core.scorecard import Scorecard
from truing.core.wording import Unit, number
from truing.data.files import MEGABYTE
from truing.graphs.grid import size_name
from truing.graphs.memory import format_bytes
from truing.graphs.results import PointResult, Sweep
from truing.graphs.selection import Choice, differ_beyond_seeds
from truing.graphs.settings import Batching

Measure = Callable[[PointResult], Sequence[float]]
"""A value for each run that has one."""

_MAX_EXPONENT = 99  # A fit on few settings can have an interval so wide that its power overflows.
_NOISE = {True: " The settings differ more than seeds do.", False: " The differences are noise.", None: ""}


def show(sweep: Sweep, choice: Choice, settings: Batching, card: Scorecard) -> None:
    for picture in (*_heat_maps(sweep, choice), *_curves(sweep, choice), _gaps(sweep, choice)):
        card.add_picture(picture)
    card.add_table(_settings_table(sweep, choice, settings))
    card.add_table(_trends_table(sweep, card.metrics, settings))
    for outcome in sweep.outcomes:
        card.item(outcome.setting.id, status=_status(outcome, choice, settings), figures=_figures(outcome, choice))


def _figures(outcome: PointResult, choice: Choice) -> dict[str, object]:
    """For the evidence: a value for each run, where runs differ."""
    targets = choice.targets
    fixed: dict[str, object] = {
        "batch_size": outcome.batch_size,
        "fan_out": outcome.setting.fan_out,
        "peak_bytes": outcome.peak,
        "structure_score": outcome.structure_score,
        "sampling_term": outcome.probe["sampling"],
        "fan_out_term": outcome.probe["fan_out_term"],
    }
    if not outcome.runs:
        return fixed
    spent = ("seconds", "cpu_seconds", "sampling_seconds", "nodes", "edges")
    return {
        **fixed,
        "validation_accuracy": outcome.accuracies,
        "test_accuracy": outcome.test_accuracies(),
        "gap": [run["best"]["gap"] for run in outcome.runs],
        "throughput": outcome.throughputs,
        "iterations_to_loss": outcome.to_loss(targets),
        "iterations_to_accuracy": outcome.to_accuracy(targets),
        "work_to_accuracy": outcome.work(targets),
        **{f"{measure}_to_accuracy": outcome.to_accuracy(targets, measure) for measure in spent},
    }


def _heat_maps(sweep: Sweep, choice: Choice) -> list[Picture]:
    targets, goal = choice.targets, number(choice.targets.accuracy, "share")
    blank = "Blank: not reached in every run, or not trained."

    def over_seeds(title: str, caption: str, measure: Measure) -> Picture:
        differ = differ_beyond_seeds([np.log(measure(outcome)).tolist() for outcome in sweep.usable])
        return _heat_map(sweep, title, caption + _NOISE[differ], lambda one: one.mean_of_all(measure(one)))

    best = max(outcome.accuracy for outcome in sweep.usable)
    pictures = [
        _heat_map(
            sweep,
            "Validation accuracy, in points behind the best",
            f"The best is {number(best, 'share')}. Within noise of it: {len(choice.tied)} of {len(sweep.usable)}.",
            lambda outcome: 100 * (best - outcome.accuracy),
        ),
        _heat_map(sweep, "Peak memory in MB", "Blank: not trained.", lambda outcome: (outcome.peak or 0) / MEGABYTE),
        over_seeds(f"Steps to a validation accuracy of {goal}", blank, lambda one: one.to_accuracy(targets)),
        over_seeds(f"Steps to a training loss of {targets.loss:.3g}", blank, lambda one: one.to_loss(targets)),
        over_seeds(f"Seconds to {goal}", blank, lambda one: one.to_accuracy(targets, "seconds")),
        over_seeds("Training nodes a second", f"On {sweep.metadata['device']}.", lambda one: one.throughputs),
    ]
    return [picture for picture in pictures if any(cell is not None for row in picture.cells for cell in row)]


def _heat_map(sweep: Sweep, title: str, caption: str, value: Callable[[PointResult], float | None]) -> Picture:
    cells = {(one.setting.batch_size, one.setting.fan_out): value(one) for one in sweep.usable}
    rows = list(dict.fromkeys(outcome.setting.batch_size for outcome in sweep.outcomes))
    columns = list(dict.fromkeys(outcome.setting.fan_out for outcome in sweep.outcomes))
    return Picture(
        title=title,
        caption=caption,
        x_label="fan-out",
        y_label="batch size",
        cells=[[cells.get((row, column)) for column in columns] for row in rows],
        x_names=list(map(size_name, columns)),
        y_names=list(map(size_name, rows)),
    )


def _curves(sweep: Sweep, choice: Choice) -> list[Picture]:
    shown = {one.setting: one for one in (choice.recommended, sweep.full_graph, choice.best, sweep.usable[0])}

    def curve(outcome: PointResult, across: str, up: str) -> Series:
        evaluations = list(zip(*(run["curve"] for run in outcome.runs), strict=False))  # As far as the shortest run.
        x = np.array([[point[across] for point in points] for points in evaluations])
        y = np.array([[point[up] for point in points] for points in evaluations])
        name = f"{size_name(outcome.setting.batch_size)} by {size_name(outcome.setting.fan_out)}"
        return Series(
            label="full graph" if outcome is sweep.full_graph else name,
            shape="line",
            x=x.mean(axis=1).tolist(),
            y=y.mean(axis=1).tolist(),
            low=y.min(axis=1).tolist(),
            high=y.max(axis=1).tolist(),
            stressed=outcome is choice.recommended,
        )

    axes = {"step": "steps", "seconds": "seconds", "accuracy": "validation accuracy", "loss": "training loss"}
    return [
        Picture(
            title=f"{axes[up].capitalize()} against {axes[across]}",
            caption="Batch size by fan-out, with the range of the seeds. The recommended setting is red.",
            x_label=axes[across],
            y_label=axes[up],
            x_scale="log",
            series=[curve(outcome, across, up) for outcome in shown.values() if outcome.is_usable],
        )
        for across, up in (("step", "accuracy"), ("seconds", "accuracy"), ("step", "loss"))
    ]


def _gaps(sweep: Sweep, choice: Choice) -> Picture:
    def points(label: str, outcomes: list[PointResult], stressed: bool) -> Series:
        gaps = [outcome.gaps(sweep.common_loss) for outcome in outcomes]
        x, y = [outcome.probe["fan_out_term"] for outcome in outcomes], [float(np.mean(own)) for own in gaps]
        return Series(label=label, x=x, y=y, low=list(map(min, gaps)), high=list(map(max, gaps)), stressed=stressed)

    return Picture(
        title="Generalisation gap against the structure score",
        caption="At equal training loss. Theorem 3 bounds the gap by the score. Each line is the range of the seeds.",
        x_label="the structure score's fan-out term",
        y_label="test loss less training loss",
        series=[points("settings", sweep.usable, False), points("recommended", [choice.recommended], True)],
    )


def _status(outcome: PointResult, choice: Choice, settings: Batching) -> str:
    if not outcome.is_usable:
        return "diverged" if outcome.has_diverged else "too large"
    if outcome is choice.recommended:
        return "recommended"
    if len(outcome.runs) < settings.seeds:
        return "dropped"
    return "tied" if any(outcome is tied for tied in choice.tied) else "less accurate"


def _spread(values: Sequence[float], runs: int, unit: Unit = "number") -> str:
    """The mean and the standard deviation over seeds."""
    if len(values) < runs:
        return f"reached in {len(values)} of {runs}" if values else "not reached"
    mean = number(float(f"{np.mean(values):.3g}"), unit)
    if runs == 1:
        return mean
    deviation = number(float(f"{np.std(values, ddof=1):.2g}"), unit)
    return f"{mean} ± {deviation}"


def _settings_table(sweep: Sweep, choice: Choice, settings: Batching) -> Table:
    targets = choice.targets
    measures: dict[str, tuple[Measure, Unit]] = {
        "Validation": (lambda one: one.accuracies, "share"),
        "Test": (PointResult.test_accuracies, "share"),
        "Steps to loss": (lambda one: one.to_loss(targets), "number"),
        "Steps to accuracy": (lambda one: one.to_accuracy(targets), "number"),
        "Seconds to accuracy": (lambda one: one.to_accuracy(targets, "seconds"), "number"),
    }

    def row(outcome: PointResult) -> list[str]:
        cells = [size_name(outcome.setting.batch_size), size_name(outcome.setting.fan_out)]
        cells += [_status(outcome, choice, settings), f"{outcome.structure_score:.3f}"]
        cells += [format_bytes(outcome.peak) if outcome.peak else f"over {format_bytes(sweep.metadata['limit'])}"]
        if not outcome.is_usable:
            return cells + [""] * (len(measures) + 2)
        last = outcome.runs[0]["curve"][-1]
        return [
            *cells,
            *(_spread(measure(outcome), len(outcome.runs), unit) for measure, unit in measures.values()),
            f"{np.mean(outcome.throughputs):,.0f}",
            f"{last['nodes'] / last['step']:,.0f} / {last['edges'] / last['step']:,.0f}",
        ]

    return Table(
        title="Every setting",
        caption=(
            f"Means and standard deviations over seeds. The targets are a validation accuracy of "
            f"{number(targets.accuracy, 'share')} and a training loss of {targets.loss:.3g}. Of each structure score, "
            f"{sweep.metadata['transport']:.3f} is the transport term."
        ),
        headings=[
            *("Batch size", "Fan-out", "Status", "Structure score", "Peak memory"),
            *measures,
            *("Training nodes a second", "Nodes / edges a step"),
        ],
        rows=list(map(row, sweep.outcomes)),
    )


def _trends_table(sweep: Sweep, metrics: dict[str, Metric], settings: Batching) -> Table:
    def measured(metric: Metric, shown: Callable[[float], str], theory: float) -> list[str]:
        if metric.value is None or metric.low is None or metric.high is None:
            return ["n/a" if metric.value is None else shown(metric.value), "too few settings"]
        reading = "same direction" if metric.value * theory > 0 else "opposite direction"
        figure = f"{shown(metric.value)} ({shown(metric.low)} to {shown(metric.high)})"
        return [figure, "no clear trend" if metric.low <= 0 <= metric.high else reading]

    def factor(exponent: float) -> str:
        return f"times {2 ** min(exponent, _MAX_EXPONENT):.2g}"

    theorem = f"Theorem {1 if settings.loss == 'mse' else 2}"
    rows = [
        [f"Steps to loss, when {size} doubles", f"{factor(bound)} ({theorem})", *measured(metric, factor, bound)]
        for size, metric in (("batch size", metrics["batch_size_exponent"]), ("fan-out", metrics["fan_out_exponent"]))
        if (bound := metric.control) is not None
    ]
    rank = measured(metrics["gap_correlation"], "{:+.2f}".format, 1)
    is_covered = sweep.metadata["hops"] == 1 and settings.optimizer == "sgd"
    return Table(
        title="The theorems beside the sweep",
        caption="The theorems are upper bounds, and no predictions. They are for one layer under SGD"
        + (", as here" if is_covered else ", which this sweep is not")
        + ", and the third is for MSE alone.",
        headings=["Trend", "In the bound", "Measured", "Reading"],
        rows=[*rows, ["Rank correlation of structure score and gap", "positive (Theorem 3)", *rank]],
    )
