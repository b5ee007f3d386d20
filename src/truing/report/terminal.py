"""Tables for the terminal. Every string goes in as `Text`, so nothing from a user or a model is read as markup."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from truing.core.escaping import on_one_line
from truing.core.findings import Report
from truing.core.runs import PAGE
from truing.core.standings import Comparison
from truing.report import comparisons, layout

_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow", "better": "green", "worse": "red"}


def print_report(report: Report, console: Console) -> None:
    table = _table("Check", "Subject", "Verdict", "Summary")
    has_room = len(layout.columns(report)) == 1  # With several steps, the notes would bury the verdicts.
    for findings in layout.by_check(report).values():
        for finding in findings:
            state = "" if finding.verdict == "skipped" else layout.column_name(layout.column_of(finding))
            notes = [_text(note, "dim") for note in finding.notes if has_room]
            summary = Text("\n").join([_text(finding.summary), *notes])
            table.add_row(_text(finding.check), _text(state), _styled(finding.verdict), summary)
        table.add_section()
    console.print(table)
    for described in filter(None, [report.subject, report.original]):
        if "tensor_types" in described:
            console.print(_text(f"Matrices in {described['name']}: {layout.plain(described['tensor_types'])}."))
    for line in [*report.notes, *(f"Also applies: {name}. {how}" for name, how in report.also_applies.items())]:
        console.print(_text(line, "dim"))
    console.print()
    console.print(_text(f"{report.verdict.upper()}: {layout.headline(report)}", _STYLES.get(report.verdict, "bold")))
    for action in layout.next_steps(report):
        console.print(_text(f"- {action.about}: {action.advice} {action.command}".rstrip()), soft_wrap=True)
    if report.folder:
        console.print()
        if report.artefact:
            console.print(_text(report.artefact.summary))
            console.print(_text(f"Artefact: {report.folder / report.artefact.path}"), soft_wrap=True)
        console.print(_text(f"Report: {report.folder / PAGE}", "bold"), soft_wrap=True)


def print_comparison(comparison: Comparison, console: Console) -> None:
    for shown in comparisons.tables(comparison):
        console.print(Text.assemble(_text(shown.title, "bold"), _text(f"  {shown.caption}".rstrip(), "dim")))
        table = _table(*shown.headings)
        for *cells, last in shown.rows:
            table.add_row(*map(_text, cells), _styled(last))
        console.print(table if shown.rows else "")
    for note in comparisons.notes(comparison):
        console.print(_text(note, "dim"))


def print_listing(entries: list[dict[str, Any]], console: Console) -> None:
    table = _table("Kind", "Name", "What it does")
    for role in dict.fromkeys(entry["role"] for entry in entries):
        for entry in (entry for entry in entries if entry["role"] == role):
            name = ", ".join(entry.get("examples", [entry["name"]]))
            table.add_row(_text(role), _text(name, "bold"), _text(entry["purpose"]))
        table.add_section()
    console.print(table)


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(_text(heading), overflow="fold")
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(on_one_line(text), style=style)


def _styled(word: str) -> Text:
    return _text(word, _STYLES.get(word, ""))
