"""The report as Markdown, for a pull request or a job summary."""

import re
from collections.abc import Iterable, Sequence

from truing.core.escaping import printable
from truing.core.findings import Finding, Report
from truing.core.standings import Comparison
from truing.report import comparisons, layout

# What starts emphasis, code, links, HTML, tables or mathematics; and what makes a bare address or a mention live.
_ACTIVE = re.compile(r"[\\`*\[\]<>|&~#$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)


def render_markdown(report: Report) -> str:
    blocks = [
        f"# {report.verdict.capitalize()}: {_escaped(report.subject.get('name', ''))}",
        _escaped(layout.headline(report)),
        _bullets(
            f"**{_escaped(layout.title(found))}**: {_escaped(found.summary)}" for found in layout.concerns(report)
        ),
    ]
    if report.artefact:
        blocks.append(f"Artefact: {_escaped(report.artefact.path)}. {_escaped(report.artefact.summary)}")
    if actions := layout.next_steps(report):
        blocks += ["## What to do next", _bullets(f"**{_escaped(do.about)}**: {_escaped(do.advice)}" for do in actions)]
    for check, findings in layout.by_check(report).items():
        blocks += [f"## {_escaped(check)}", _verdicts(findings), _metrics(findings)]
    facts = {"Subject": report.subject, "Original": report.original, "Versions": report.versions}
    notes = [f"Note: {note}" for note in report.notes]
    notes += [f"{name}: {layout.plain(value)}" for name, value in facts.items() if value]
    blocks += ["## About this run", _bullets(map(_escaped, notes))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_comparison(comparison: Comparison) -> str:
    blocks = [f"# A comparison of {len(comparison.verdicts)} runs"]
    for table in comparisons.tables(comparison):
        blocks += [f"## {_escaped(table.title)}", _escaped(table.caption)]
        blocks += [_table(table.headings, table.rows)] if table.rows else []
    return "\n\n".join(filter(None, [*blocks, _bullets(map(_escaped, comparisons.notes(comparison)))])) + "\n"


def _verdicts(findings: list[Finding]) -> str:
    rows = [
        [_state(finding), finding.verdict, " ".join([finding.summary, *finding.notes]), str(finding.unscored)]
        for finding in findings
    ]
    return _table(["Subject", "Verdict", "Summary", "Unscored"], rows)


def _metrics(findings: list[Finding]) -> str:
    rows = [
        [
            name,
            metric.limit.text(metric.unit) if metric.limit else "",
            *(layout.figure(found.metrics[name], metric.unit) if name in found.metrics else "" for found in findings),
        ]
        for name, metric in layout.metrics_of(findings).items()
    ]
    return _table(["Metric (95% interval)", "Limit", *map(_state, findings)], rows) if rows else ""


def _state(finding: Finding) -> str:
    return layout.column_name(layout.column_of(finding)) + (" (simulated)" if finding.simulated else "")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [map(_escaped, headings), ["---"] * len(headings), *(map(_escaped, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _escaped(text: str) -> str:
    return _ACTIVE.sub(r"\\\g<0>", " ".join(printable(text).split()))
