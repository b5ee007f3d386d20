"""Choosing the stops, and running their commands in a folder for each."""

import os
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from shlex import quote

from rich.console import Console

import truing
from truing import commands
from truing.core import progress
from truing.core.errors import InputError
from truing.core.extras import require
from truing.core.files import sync, write_text
from truing.core.findings import Report
from truing.core.permissions import equalize
from truing.core.runs import PAGE, REPORT, RunFolder
from truing.models.grading.classifier import rules_only
from truing.report import html, terminal
from truing.report.tours import CommandResult, StopResult
from truing.tour.stop import Command, Stop


def take_tour(names: Sequence[str], out: Path, console: Console, *, everything: bool = False) -> int:
    """Returns the exit code: 0 if every stop went as planned, 2 if a command was refused, and otherwise 1."""
    folder = RunFolder(out.expanduser())
    folder.refuse_if_foreign()
    if names and everything:
        raise InputError(f"--all shows {names[0]} too. Give names or --all, and not both.")
    from truing.tour import stops  # Only now, since the tiny subjects take seconds to import.

    chosen = list(dict.fromkeys(stops.name_for(name) for name in names)) or (stops.ALL if everything else stops.DEFAULT)
    for name in chosen if names else ():
        if reason := _missing_extra(stops.ALL[name].needs, f"The stop {name}"):
            raise InputError(reason)
    visits = {}
    with folder.claimed({"command": "demo", "version": truing.__version__}), _on_one_thread(), rules_only():
        for number, name in enumerate(chosen, start=1):
            visits[name] = _visit(stops.ALL[name], folder, f"{number}/{len(chosen)}", console)
        earlier = (_read_visit(stop, folder.path / name) for name, stop in stops.ALL.items() if name not in visits)
        write_text(folder.path / PAGE, html.render_tour([*visits.values(), *filter(None, earlier)]))
    terminal.print_tour(list(visits.values()), folder.path / PAGE, console)
    if not (names or everything):
        console.print("To see any other check or repair: truing demo NAME. For the names: truing list")
    unexpected = [leg for visit in visits.values() for leg in visit.legs if leg.surprise]
    return max((1 if leg.report else 2 for leg in unexpected), default=0)


def _visit(stop: Stop, folder: RunFolder, place: str, console: Console) -> StopResult:
    visit = replace(_new_visit(stop), left_out=_missing_extra(stop.needs, "This stop"))
    terminal.print_stop(visit, place, console)
    if visit.left_out:
        return visit
    home, legs = folder.path / stop.name, []
    with progress.bars_only():
        _write_files(stop, folder, home)
    terminal.print_command(f"cd {quote(os.fspath(home))}", console)
    # There, the commands run exactly as they are printed, and no truing.toml of the user's applies.
    with chdir(home):
        for command in stop.commands:
            terminal.print_command(command.line, console, command.purpose)
            legs.append(_run(command))
            terminal.print_leg(legs[-1], console)
    visit = replace(visit, legs=legs)
    terminal.print_ending(visit, console)
    return visit


def _write_files(stop: Stop, folder: RunFolder, home: Path) -> None:
    """Each appears whole or not at all, and one that is there is kept."""
    home.mkdir(exist_ok=True)
    with folder.scratch(stop.name) as scratch:
        scratch.mkdir(parents=True, exist_ok=True)
        for name, make in stop.files.items():
            if not (home / name).exists():
                made = (scratch / name).absolute()
                with chdir(home):  # A file may be made from an earlier one.
                    make(made)
                equalize(made)
                for file in filter(Path.is_file, [made, *made.rglob("*")]):
                    sync(file)
                made.rename(home / name)


def _run(command: Command) -> CommandResult:
    if reason := _missing_extra(command.needs, "This command"):
        return replace(_leg(command), left_out=reason)
    start = commands.check if command.verb == "check" else commands.repair
    try:
        with progress.bars_only():
            return _leg(command, start(command.name, command.subject, quiet=True, **command.options))
    except InputError as error:
        return replace(_leg(command), surprise=" ".join(["The command was refused:", *str(error).splitlines()]))


def _read_visit(stop: Stop, home: Path) -> StopResult | None:
    """A stop that an earlier tour finished in this folder stays on the page."""
    legs = []
    for command in stop.commands:
        run = RunFolder(home / command.options["out"])
        if (run.path / REPORT).is_file():
            try:
                legs.append(_leg(command, run.report()))
            except InputError:
                return None
        elif reason := _missing_extra(command.needs, "This command"):
            legs.append(replace(_leg(command), left_out=reason))
        else:
            return None
    return replace(_new_visit(stop), legs=legs)


def _new_visit(stop: Stop) -> StopResult:
    return StopResult(stop.name, stop.title, stop.story, stop.methods, stop.plotted, stop.ending, stop.caveat)


def _leg(command: Command, report: Report | None = None) -> CommandResult:
    surprise = command.surprise(report) if report else None
    return CommandResult(command.purpose, command.line, command.options["out"], report, surprise)


def _missing_extra(modules: Sequence[str], user: str) -> str | None:
    try:
        for module in modules:
            require(module, user)
    except InputError as error:
        return str(error)
    return None


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Models this small gain nothing from more, and the number of threads changes their floating-point results."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
