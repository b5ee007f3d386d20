"""The commands. Those for checks and repairs, with all their flags, come from the registry."""

import json
import pkgutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter
from rich.console import Console

import truing
from truing import commands
from truing.catalog import registry
from truing.cli.flags import flag_groups, with_flags
from truing.commands.schemas import config_schema, report_schema
from truing.core.components import Check, Repair
from truing.core.errors import InputError
from truing.core.files import user_path, write_text
from truing.core.findings import Report
from truing.core.permissions import mask_for, restricted
from truing.core.runs import REPORT
from truing.core.settings import Settings
from truing.report import terminal
from truing.run.options import (
    AuditOptions,
    CheckOptions,
    RepairOptions,
    usual_checks,
    verifying_checks,
)

_EXIT_CODES = "Exit codes: 0 nothing failed, 1 a finding failed, 2 bad input or an error, 3 something inconclusive."
_DEMO_EXIT_CODES = "Exit codes: 0 every stop went as planned, 1 one did not, 2 bad input or an error."


def build_app() -> App:
    app = App(
        name="truing",
        help=truing.__doc__ or "",
        help_epilogue=_EXIT_CODES,
        help_format="plaintext",
        version=lambda: truing.__version__,
    )
    audit = _command(commands.audit, AuditOptions, usual_checks())
    app.command(audit, name="audit", help="Run a subject's usual checks, as it is and after each shipping step.")
    checks = App(name="check", help="Run one check on every item.")
    for name, check in registry().all(Check).items():
        checks.command(_command(partial(commands.check, name), CheckOptions, [check]), name=name, help=check.purpose())
    repairs = App(name="repair", help="Repair a subject, and verify the artefact from disk.")
    for name, repair in registry().all(Repair).items():
        command = _command(partial(commands.repair, name), RepairOptions, [repair, *verifying_checks(repair)])
        repairs.command(command, name=name, help=repair.purpose())
    for group, role in ((checks, Check), (repairs, Repair)):
        group.default(_build_fallback(role))
        app.command(group)
    app.command(demo, help_epilogue=_DEMO_EXIT_CODES)
    app.command(compare)
    app.command(report)
    app.command(list_all, name="list")
    app.command(schema)
    app.command(completion)
    return app


def demo(
    *names: Annotated[str, Parameter(help="Checks or repairs to show. By default, a few of the quickest.")],
    all: Annotated[bool, Parameter(help="Show every check and repair.", negative=(), show_default=False)] = False,
    out: Annotated[Path, Parameter(help="The folder for the subjects, the runs and the report.")] = Path("truing-demo"),
) -> int:
    """Take a tour with no download: find faults that are planted in tiny subjects, repair them, and verify."""
    take_tour = pkgutil.resolve_name("truing.tour.runner:take_tour")  # By name, since it brings in torch.
    return take_tour(names, out, _console(), everything=all)


def compare(
    *runs: Annotated[Path, Parameter(help="The folders of two or more runs. The first is the reference.")],
    metric: Annotated[
        list[str] | None, Parameter(help="The only metrics to rank and test, separated by commas.", negative=())
    ] = None,
    format: Annotated[Literal["table", "markdown", "html", "json"], Parameter(help="What to write.")] = "table",
    out: Annotated[Path | None, Parameter(help="A new file to write, instead of standard output.")] = None,
) -> None:
    """Rank runs, and compare them item by item."""
    if out and format == "table":
        raise InputError("--out needs a --format: markdown, html or json.")
    comparison = commands.compare(*runs, metric=metric or ())
    if format == "table":
        terminal.print_comparison(comparison, _console())
    else:
        _write_output(commands.render(comparison, format), out, runs)


def report(
    run: Annotated[Path, Parameter(help="A run's folder, or its report.json.")],
    /,
    *,
    format: Annotated[
        Literal["html", "markdown", "card", "junit", "json"],
        Parameter(help="What to write. A card is a short Markdown section for a model card."),
    ] = "markdown",
    out: Annotated[Path | None, Parameter(help="A new file to write, instead of standard output.")] = None,
) -> None:
    """Render a finished run's report."""
    _write_output(commands.render(run, format), out, [run])


def list_all(
    *, format: Annotated[Literal["table", "json"], Parameter(help="JSON adds options and metrics.")] = "table"
) -> None:
    """List the checks, repairs, shipping steps and kinds of subject."""
    if format == "json":
        print(json.dumps(commands.available(), indent=2))
    else:
        terminal.print_listing(commands.available(), _console())


def schema(of: Annotated[Literal["config", "report"], Parameter(help="truing.toml, or report.json.")], /) -> None:
    """Print a JSON Schema, for editors and validators."""
    print(json.dumps(config_schema() if of == "config" else report_schema(), indent=2))


def completion(shell: Annotated[Literal["bash", "zsh", "fish", "powershell"], Parameter(help="Yours.")], /) -> None:
    """Print a script that completes commands and flags."""
    print(build_app().generate_completion(shell=shell))


def _write_output(text: str, out: Path | None, runs: Sequence[Path]) -> None:
    if out is None:
        sys.stdout.buffer.write(text.encode())
    elif out.exists() and not (out.is_file() and out.read_bytes() == text.encode()):
        raise InputError(f"{out} exists, and was left as it is. Remove it, or choose another --out.")
    else:
        out.parent.mkdir(parents=True, exist_ok=True)
        with restricted(mask_for((run / REPORT if run.is_dir() else run for run in map(user_path, runs)), out)):
            write_text(out, text)


def _command(start: Callable[..., Report], run_options: type[Settings], methods: list[Any]) -> Callable[..., int]:
    def command(subject: str, /, **options: Any) -> int:
        finished = start(subject, **options)
        terminal.print_report(finished, _console())
        return finished.exit_code

    hidden = methods[0].sets_itself if issubclass(methods[0], Repair) else ()
    return with_flags(command, flag_groups(run_options, methods), hidden)


def _build_fallback(role: type[Check] | type[Repair]) -> Callable[..., None]:
    def refuse(*words: Annotated[str, Parameter(allow_leading_hyphen=True, show=False)]) -> None:
        if words:
            registry().get(role, words[0])
        raise InputError(f"Name a {role.role}. Choose from: {', '.join(registry().all(role))}.")

    return refuse


def _console() -> Console:
    # A log has no width of its own, and 80 columns would fold every summary.
    return Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 140)
