"""A comparison of runs as tables, which every format renders."""

from collections import Counter
from collections.abc import Mapping

from truing.core.findings import Metric, Table
from truing.core.leaderboard import Comparison, Difference, FileChoice, Hardest, Ranking, ShippedFile
from truing.core.wording import count, listed, number, size, some
from truing.report import layout

_UNCLEAR = {
    "no clear change": "with no clear change",
    "not paired": "that cannot be paired",
    "unreliable judge": "from an unreliable judge",
}


def entries_table(comparison: Comparison) -> Table:
    rows = []
    for label, runs in comparison.entries.items():
        verdicts = Counter(comparison.verdicts[run] for run in runs)
        tally = [f"{times} {verdict}" if len(runs) > 1 else verdict for verdict, times in verdicts.items()]
        rows.append([label, some(runs, 3), ", ".join(tally)])
    return Table(title="Entries", headings=["Entry", "Runs", "Verdict"], rows=rows)


def files_table(choice: FileChoice) -> Table:
    def cell(file: ShippedFile, name: str) -> str:
        if (metric := file.metrics.get(name)) is None or metric.value is None:
            return ""
        return f"{round(metric.value * metric.n)} of {metric.n}" if metric.unit == "share" else f"{metric.value:.2g}"

    headings = {"kl_divergence": "KL divergence", "overturned_rate": "Overturned replies"}
    headings["regression_rate"] = "Task regressions"
    rows = [
        [one.name, size(one.bytes) if one.bytes else "", *(cell(one, name) for name in headings), one.verdict]
        for one in choice.files
    ]
    return Table(
        title="Files", caption=choice.says, headings=["File", "Size", *headings.values(), "Verdict"], rows=rows
    )


def opening_table(comparison: Comparison) -> Table:
    return files_table(comparison.choice) if comparison.choice else entries_table(comparison)


def ranking_table(ranking: Ranking) -> Table:
    ranks = {standing.entry: standing.rank for standing in ranking.standings}
    rows = []
    for standing in ranking.standings:
        behind = [entry for entry, rank in ranks.items() if rank > standing.rank]
        ahead = "all below" if len(behind) > 1 and standing.ahead_of == behind else "; ".join(standing.ahead_of)
        rows.append([str(standing.rank), standing.entry, _format_metric(standing.metric), ahead, standing.verdict])
    better = ranking.standings[0].metric.better
    return Table(
        title=f"{_about(ranking)}: {ranking.metric}",
        caption=f"{better.capitalize()} is better." if better else "The highest stands first.",
        headings=["Rank", "Entry", "Value (95% interval)", "Clearly ahead of", "Finding"],
        rows=rows,
    )


def hardest_table(hardest: Hardest) -> Table:
    rows = []
    for label, metrics in hardest.entries.items():
        names = _tied_with_first({name: metric.value for name, metric in metrics.items()})
        rest = [name for name in metrics if name not in names]
        following = [rest[0], _format_metric(metrics[rest[0]])] if rest else ["", ""]
        rows.append([label, some(names, 2) if rest else "all alike", _format_metric(metrics[names[0]]), *following])
    caption = ""
    if len(names := _tied_with_first(hardest.mean)) < len(hardest.mean) and len(rows) > 1:
        unit = next(iter(hardest.entries.values()))[names[0]].unit
        caption = f"On average: {listed(names)}, at {number(hardest.mean[names[0]], unit)}."
    return Table(
        title=f"{_about(hardest)}: the hardest {hardest.family}",
        caption=caption,
        headings=["Entry", "Hardest", "Value (95% interval)", "Next", "Value"],
        rows=rows,
    )


def difference_tables(comparison: Comparison) -> list[Table]:
    """Of many entries, only the clear differences are listed."""
    labels = dict.fromkeys(difference.entry for difference in comparison.differences)
    first = next(iter(comparison.entries)) if len(comparison.entries) > 1 else comparison.reference
    tables = []
    for label in labels:
        found = [difference for difference in comparison.differences if difference.entry == label]
        shown = [difference for difference in found if len(labels) == 1 or difference.outcome not in _UNCLEAR]
        hidden = Counter(difference.outcome for difference in found if len(labels) > 1)
        left_out = [
            f"{count(hidden[outcome], 'metric')} {words}" for outcome, words in _UNCLEAR.items() if hidden[outcome]
        ]
        tables.append(
            Table(
                title=f"{label} against {first}",
                caption=f"Not listed: {listed(left_out)}." if left_out else "",
                headings=["Check", "Metric", "Reference", "This entry", "Paired change", "p (Holm)", "Outcome"],
                rows=[_difference_row(difference) for difference in shown],
            )
        )
    return tables


def tables(comparison: Comparison) -> list[Table]:
    ranked = [*map(ranking_table, comparison.rankings), *map(hardest_table, comparison.hardest)]
    return [opening_table(comparison), *ranked, *difference_tables(comparison)]


def notes(comparison: Comparison) -> list[str]:
    tested = f"Clear means p < 0.05, after Holm's correction for {count(comparison.tests, 'test')}."
    untested = "Nothing was tested. That takes shared items, and a sound metric with a value for each of them."
    return [*comparison.notes, tested if comparison.tests else untested]


def _difference_row(row: Difference) -> list[str]:
    unit, change = row.measured.unit, row.change
    values = [number(side.value, unit) + _precision(side) for side in (row.reference, row.measured)]
    paired = layout.format_value(change, unit, signed=True) if change else ""
    p_value = f"{change.p_value:.2g}" if change and change.p_value is not None else ""
    return [_about(row), row.metric, *values, paired, p_value, row.outcome]


def _about(part: Ranking | Hardest | Difference) -> str:
    return f"{part.check} after {part.after}" if part.after else part.check


def _format_metric(metric: Metric) -> str:
    return layout.format_value(metric, metric.unit) + _precision(metric)


def _precision(metric: Metric) -> str:
    return f"; judge's precision {number(metric.precision.value, 'share')}" if metric.precision else ""


def _tied_with_first(values: Mapping[str, float | None]) -> list[str]:
    return [name for name, value in values.items() if value == next(iter(values.values()))]
