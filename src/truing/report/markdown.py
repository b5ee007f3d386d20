"""The report as Markdown, for a pull request, a job summary or a model card."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from truing.core.escaping import on_one_line, printable
from truing.core.findings import Finding, ReplyPair, Report
from truing.core.leaderboard import Comparison
from truing.core.scope import BUNDLED
from truing.report import comparisons, layout, removals, reply_pairs

# What starts emphasis, code, links, HTML, tables or mathematics; and what makes a bare address or a mention live.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)
# What starts a list or a rule, at the beginning of a block.
_BLOCK_START = re.compile(r"^(?=[-+](?: |$)|--)|^\d+(?=[.)](?: |$))")


def render_markdown(report: Report) -> str:
    judged = report.subject.get("name", "") + (f" after the repair {report.repair}" if report.repair else "")
    blocks = [
        f"# {report.verdict.capitalize()}: {_escape(judged)}",
        _escape(layout.headline(report)),
        _bullets(f"**{_escape(layout.title(found))}**: {_escape(found.summary)}" for found in layout.concerns(report)),
    ]
    if report.artefact:
        blocks.append(f"Artefact: {_escape(report.artefact.path)}. {_escape(report.artefact.summary)}")
    if report.export:
        blocks.append(_escape(layout.export_sentence(report.export)))
    if record := removals.build_record(report):
        blocks += [f"## {record.title}", _table(record.headings, record.rows), record.caption]
    if actions := layout.next_steps(report):
        blocks += ["## What to do next", _bullets(map(_action, actions))]
    for check, findings in layout.by_check(report).items():
        blocks += [f"## {_escape(check)}", _verdicts(findings), *map(_worst_changes, findings), _metrics(findings)]
    facts = {"Subject": report.subject, "Original": report.original, "Versions": report.versions}
    notes = [f"Measured on {report.created[:10]}.", *(f"Note: {note}" for note in report.notes)]
    notes += [f"{name}: {layout.format_fact(value)}" for name, value in facts.items() if value]
    blocks += ["## About this run", _bullets(map(_escape, notes))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_card(report: Report) -> str:
    """A section for a model card: what was measured on what, without advice, replies or the names of local files."""
    findings = [found for found in report.findings if found.decides and found.verdict != "skipped"]
    fingerprint = report.artefact.fingerprint if report.artefact else report.subject.get("fingerprint")
    rows = [
        [found.check, _variant(found), found.verdict, *cells]
        for found in findings
        for cells in _main_metrics(found) or [["", "", ""]]
    ]
    samples = sorted({name.rstrip("'") for name, one in report.inputs.items() if one["source"] == BUNDLED})
    skipped = ", ".join(found.check for found in report.findings if found.verdict == "skipped")
    limit, is_shipped = report.settings.get("limit"), bool(report.original)
    facts = [
        f"Measured with truing {report.versions.get('truing', '')} on {report.created[:10]}.",
        f"The subject's fingerprint is {fingerprint}.",
        *['It is the shipped file, and "unchanged" is the model that it was made from.'] * is_shipped,
        *["It was also held to an earlier run, and fails where it is clearly worse."] * ("baseline" in report.inputs),
        *[f"It was repaired with {report.repair}."] * bool(report.repair),
        *([layout.export_sentence(report.export)] if report.export else []),
        *["A simulated step predicts a file, and did not test one."] * any(found.simulated for found in findings),
        *[f"These inputs were small model-written samples, and no benchmark: {', '.join(samples)}."] * bool(samples),
        *["This was a quick audit, on a sample of the items."] * bool(report.settings.get("quick")),
        *[f"The items of each list were limited to {limit}."] * bool(limit),
        *[f"These checks were skipped: {skipped}."] * bool(skipped),
        "A pass covers the items that were tested, and no others.",
    ]
    headings = ["Check", "Subject", "The check's verdict", "Metric", "Value (95% interval)", "Limit"]
    verdict = f"**{report.verdict.capitalize()}.** {_escape(layout.headline(report))}"
    blocks = ["## Trust audit", verdict, _table(headings, rows) if rows else "", _bullets(map(_escape, facts))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_comparison(comparison: Comparison) -> str:
    blocks = [f"# A comparison of {len(comparison.verdicts)} runs"]
    for table in comparisons.tables(comparison):
        blocks += [f"## {_escape(table.title)}", _escape(table.caption)]
        blocks += [_table(table.headings, table.rows)] if table.rows else []
    return "\n\n".join(filter(None, [*blocks, _bullets(map(_escape, comparisons.notes(comparison)))])) + "\n"


def _action(action: layout.Action) -> str:
    command = on_one_line(action.command)
    fence = "`" * (1 + max(map(len, re.findall("`+", command)), default=0))
    return f"**{_escape(action.about)}**: {_escape(action.advice)}" + f" {fence} {command} {fence}" * bool(command)


def _main_metrics(finding: Finding) -> list[list[str]]:
    main = [one for one in finding.metrics.values() if one.headline or one.limit or one.verdict == "fail"]
    return [
        [one.label, layout.format_value(one, one.unit), one.limit.text(one.unit) if one.limit else ""]
        for one in main or finding.metrics.values()
    ]


def _verdicts(findings: list[Finding]) -> str:
    rows = [
        [_variant(finding), finding.verdict, " ".join([finding.summary, *finding.notes]), str(finding.unscored)]
        for finding in findings
    ]
    return _table(["Subject", "Verdict", "Summary", "Unscored"], rows)


def _worst_changes(finding: Finding) -> str:
    lines = [f"{_escape(pair.prompt)} → {_difference(pair)}" for pair in reply_pairs.worst(finding)]
    return f"The worst changes ({_escape(_variant(finding))}):\n\n{_bullets(lines)}" if lines else ""


def _difference(pair: ReplyPair) -> str:
    """Marks work only between spaces, so a change within a word is set apart from the rest of it."""
    marks = {"kept": "", "removed": "~~", "added": "**"}
    stretches = groupby(reply_pairs.runs(pair), lambda run: run.kind)
    texts = ((marks[kind], _escape("".join(run.text for run in own))) for kind, own in stretches)
    return " ".join(f"{mark}{text}{mark}" for mark, text in texts if text)


def _metrics(findings: list[Finding]) -> str:
    rows = [
        [
            name,
            metric.limit.text(metric.unit) if metric.limit else "",
            *(layout.format_value(one.metrics[name], metric.unit) if name in one.metrics else "" for one in findings),
        ]
        for name, metric in layout.metrics_of(findings).items()
    ]
    return _table(["Metric (95% interval)", "Limit", *map(_variant, findings)], rows) if rows else ""


def _variant(finding: Finding) -> str:
    return layout.variant_name(finding) + (" (simulated)" if finding.simulated else "")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [map(_escape, headings), ["---"] * len(headings), *(map(_escape, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _escape(text: str) -> str:
    return _BLOCK_START.sub(r"\g<0>\\", _MARKUP.sub(r"\\\g<0>", " ".join(printable(text).split())))
