"""`compare`, `report` and `list`: commands that read what is already there."""

import pkgutil
from collections.abc import Sequence
from typing import Any

from truing.catalog import registry
from truing.core.components import Check, Step
from truing.core.errors import InputError, suggest
from truing.core.history import Run, report_of
from truing.core.leaderboard import Comparison
from truing.core.settings import comma_separated

_RENDERERS = {
    "html": "truing.report.html:render_html",
    "markdown": "truing.report.markdown:render_markdown",
    "card": "truing.report.markdown:render_card",
    "junit": "truing.report.junit:render_junit",
}
_COMPARISON_RENDERERS = {name: f"truing.report.{name}:render_comparison" for name in ("html", "markdown")}


def compare(*runs: Run, metric: str | Sequence[str] = ()) -> Comparison:
    """Ranks runs, and compares each with the first, item by item. A run is a report, or its folder."""
    from truing.core.ranking import compare_reports

    if len(runs) < 2:
        raise InputError("compare needs two runs or more. The first is the reference.")
    return compare_reports([report_of(run) for run in runs], comma_separated(metric))


def render(run: Run | Comparison, format: str = "markdown") -> str:
    """A run's report as html, markdown, card, junit or json, or a comparison as html, markdown or json."""
    renderers = _COMPARISON_RENDERERS if isinstance(run, Comparison) else _RENDERERS
    if format not in (known := [*renderers, "json"]):
        raise InputError(f"There is no format called {format!r}. {suggest(format, known)}")
    record = run if isinstance(run, Comparison) else report_of(run)
    return record.as_json() if format == "json" else pkgutil.resolve_name(renderers[format])(record)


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
