"""`compare`, `report` and `list`: commands that read what is already there."""

import os
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truing.catalog import registry
from truing.core.components import Check, Step
from truing.core.errors import InputError, suggest
from truing.core.findings import Report
from truing.core.runs import PAGE, RunFolder

if TYPE_CHECKING:
    from truing.core.comparison import Comparison

Run = Report | str | os.PathLike[str]

_RENDERERS = {
    "html": "truing.report.html:render_html",
    "markdown": "truing.report.markdown:render_markdown",
    "junit": "truing.report.junit:render_junit",
}
FORMATS = (*_RENDERERS, "json")


def compare(*runs: Run) -> "Comparison":
    """Compares each run with the first, item by item. A run is a report, or its folder."""
    from truing.core.comparison import compare_reports

    if len(runs) < 2:
        raise InputError("compare needs two runs or more. The first is the reference.")
    return compare_reports([_report(run) for run in runs])


def render(run: Run, format: str = "markdown") -> str:
    """A run's report as html, markdown, junit or json. The twin of `truing report`."""
    if format not in FORMATS:
        raise InputError(f"There is no format called {format!r}. {suggest(format, FORMATS)}")
    report = _report(run)
    return report.as_json() if format == "json" else pkgutil.resolve_name(_RENDERERS[format])(report)


def available() -> list[dict[str, Any]]:
    """Every check, repair, step, kind of subject and loader, with its options. The twin of `truing list`."""
    entries = []
    for component in registry():
        options = {name: field.description for name, field in component.model_fields.items()}
        entry = {"role": component.role, "name": component.name, "purpose": component.purpose(), "options": options}
        if issubclass(component, Check):
            entry["metrics"] = {name: spec.label for name, spec in component.metrics.items()}
        if issubclass(component, Step):
            entry["examples"] = component.spellings()
        entries.append(entry)
    return entries


def _report(run: Run) -> Report:
    if isinstance(run, Report):
        return run
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"A run is a report or its folder, and this is a {type(run).__name__}.")
    path = Path(run).expanduser()
    if path.name == PAGE:
        path = path.parent
    return RunFolder(path.parent).report(path.name) if path.is_file() else RunFolder(path).report()
