"""Tables for the terminal. Every string goes in as `Text`, so nothing from a user or a model is read as markup."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from truing.core.escaping import on_one_line
from truing.core.findings import Report
from truing.core.leaderboard import Comparison
from truing.core.runs import PAGE
from truing.core.wording import sentence
from truing.report import comparisons, layout, tours

_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow", "better": "green", "worse": "red"}


def print_report(report: Report, console: Console) -> None:
    table = _table("Check", "Subject", "Verdict", "Summary")
    has_room = len(layout.columns(report)) == 1  # With several steps, the notes would bury the verdicts.
    for findings in layout.by_check(report).values():
        for finding in findings:
            state = "" if finding.verdict == "skipped" else layout.variant_name(finding)
            notes = [_text(note, "dim") for note in finding.notes if has_room]
            summary = Text("\n").join([_text(finding.summary), *notes])
            table.add_row(_text(finding.check), _text(state), _styled(finding.verdict), summary)
        table.add_section()
    console.print(table)
    for described in filter(None, [report.subject, report.original]):
        if "tensor_types" in described:
            types, engine = layout.format_fact(described["tensor_types"]), described.get("engine")
            console.print(_text(f"Matrices in {described['name']}: {types}." + f" It ran in {engine}." * bool(engine)))
        if "thinking" in described:
            console.print(_text(f"Thinking was {described['thinking']} in {described['name']}."))
    for note in report.notes:
        console.print(_text(note, "dim"))
    if report.also_applies:
        how = "Add [checks.NAME] to truing.toml, or run: truing check NAME SUBJECT"
        console.print(_text(f"Other checks that apply: {', '.join(report.also_applies)}. {how}", "dim"))
    console.print()
    console.print(_text(f"{report.verdict.upper()}: {layout.headline(report)}", _STYLES.get(report.verdict, "bold")))
    for action in layout.next_steps(report):
        console.print(_text(f"- {action.about}: {action.advice} {action.command}".rstrip()), soft_wrap=True)
    if report.folder:
        console.print()
        if report.artefact:
            console.print(_text(report.artefact.summary))
            console.print(_text(f"Artefact: {report.folder / report.artefact.path}"), soft_wrap=True)
        if report.export:
            console.print(_text(layout.export_sentence(report.export)), soft_wrap=True)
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


def print_stop(visit: tours.StopResult, place: str, console: Console) -> None:
    console.print()
    console.rule(_text(f"{place}  {visit.title}", "bold"), align="left", style="dim")
    console.print(_text(visit.left_out or visit.story), soft_wrap=bool(visit.left_out))


def print_command(line: str, console: Console, purpose: str = "") -> None:
    if purpose:
        console.print(Text.assemble("\n", _text(purpose)))
    console.print(_text(f"$ {line}", "bold cyan"), soft_wrap=True)


def print_leg(leg: tours.CommandResult, console: Console) -> None:
    grid = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for finding in leg.findings:
        grid.add_row(_styled(finding.verdict), _text(layout.title(finding)), _text(finding.summary))
    if leg.findings:
        console.print(grid)
    if leg.left_out:
        console.print(_text(f"  Left out: {leg.left_out}", "yellow"), soft_wrap=True)  # Holds a command to copy.
    if leg.surprise:
        console.print(_text(f"  Not as planned: {leg.surprise}", _STYLES["fail"]))


def print_ending(visit: tours.StopResult, console: Console) -> None:
    ending = _text(f"{sentence([visit.outcome])} ", _STYLES.get(visit.tone, "bold"))
    console.print(Text.assemble("\n", ending, _text(visit.caveat if visit.went_as_planned else "")))


def print_tour(visits: Sequence[tours.StopResult], page: Path, console: Console) -> None:
    table = _table("Stop", "Commands", "Outcome")
    for visit in visits:
        table.add_row(
            _text(visit.title), _text(", ".join(visit.methods)), _text(visit.outcome, _STYLES.get(visit.tone, ""))
        )
    console.print(table)
    console.print(_text(tours.headline(visits), _STYLES["fail" if any(visit.surprise for visit in visits) else "pass"]))
    for visit in (visit for visit in visits if visit.surprise):
        console.print(_text(f"- {visit.name}: {visit.surprise}"))
    console.print(_text(f"Report: {page}", "bold"), soft_wrap=True)


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(_text(heading), overflow="fold")
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(on_one_line(text), style=style)


def _styled(word: str) -> Text:
    return _text(word, _STYLES.get(word, ""))
