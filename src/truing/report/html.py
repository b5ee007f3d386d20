"""The report as one self-contained page. It loads nothing, and can run no script but its own filter of replies."""

import base64
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup, escape

from truing.core.escaping import printable
from truing.core.findings import Finding, Gallery, Metric, Picture, Report
from truing.core.leaderboard import Comparison, Hardest, Ranking
from truing.core.wording import number
from truing.report import comparisons, layout, removals, reply_pairs, tours
from truing.report.plots import heat_overlay, interval_plot, picture_plot

_MAX_LABEL_LENGTH = 28


@dataclass(frozen=True)
class Plot:
    metric: Metric
    image: str
    description: str
    has_intervals: bool


def render_html(report: Report) -> str:
    helpers = {"layout": layout, "number": number, "plots": _plots, "anchor": _anchor, "highlighted": _highlight}
    helpers |= {"heat_range": _heat_range, "overlay": _overlay}
    return _template("report.html").render(report=report, record=removals.build_record(report), **helpers)


def render_comparison(comparison: Comparison) -> str:
    return _template("comparison.html").render(comparison=comparison, shown=comparisons)


def render_tour(visits: Sequence[tours.StopResult]) -> str:
    helpers = {"layout": layout, "plot": _plot, "highlighted": _highlight}
    return _template("tour.html").render(visits=visits, headline=tours.headline(visits), **helpers)


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("truing.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_without_controls,
    )
    environment.filters["plot_url"] = _plot_url
    script = resources.files("truing.report").joinpath("templates/replies.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {"reply_pairs": reply_pairs, "script": Markup(script), "script_hash": script_hash}
    return environment.get_template(name)


def _plot_url(part: Picture | Ranking | Hardest) -> str:
    if isinstance(part, Ranking):
        rows = {f"{place}. {_shorten(one.entry)}": one.metric for place, one in enumerate(part.standings, start=1)}
        return _svg_url(interval_plot(rows, width=5))
    if isinstance(part, Hardest):
        names = list(dict.fromkeys([*part.mean, *(name for own in part.entries.values() for name in own)]))
        cells = [[own[name].value if name in own else None for own in part.entries.values()] for name in names]
        part = Picture(title=part.family, cells=cells, x_names=[*map(_shorten, part.entries)], y_names=names)
    return _svg_url(picture_plot(part))


def _shorten(label: str) -> str:
    """Keeps the end, since labels tend to share their beginnings."""
    return label if len(label) <= _MAX_LABEL_LENGTH else "…" + label[1 - _MAX_LABEL_LENGTH :]


def _plots(findings: list[Finding]) -> list[Plot]:
    plots = []
    for name, metric in layout.metrics_of(findings).items():
        rows = {
            layout.variant_name(finding): finding.metrics[name]
            for finding in findings
            if name in finding.metrics and finding.metrics[name].value is not None
        }
        if rows and (metric.limit or metric.plotted):
            plots.append(_plot(metric, rows))
    return plots


def _plot(metric: Metric, rows: dict[str, Metric], width: float = 3.5) -> Plot:
    description = "; ".join(f"{state}: {layout.format_value(row, row.unit)}" for state, row in rows.items())
    has_intervals = any(layout.format_interval(row, row.unit) for row in rows.values())
    return Plot(metric, _svg_url(interval_plot(rows, width)), description, has_intervals)


def _svg_url(svg: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def _heat_range(gallery: Gallery) -> tuple[float, float] | None:
    """None for a gallery with no heat map."""
    values = [value for tile in gallery.tiles for row in tile.heat for value in row]
    return (gallery.heat_range or (min(values), max(values))) if values else None


def _overlay(heat: list[list[float]], low: float, high: float) -> str:
    return "data:image/png;base64," + base64.b64encode(heat_overlay(heat, low, high)).decode()


def _anchor(finding: Finding) -> str:
    return re.sub(r"[^\w+.-]+", "-", "-".join(filter(None, [finding.check, finding.stage, finding.after])))


def _highlight(text: str, phrase: str | None) -> Markup:
    return Markup("<mark>{}</mark>").format(phrase).join(text.split(phrase)) if phrase else escape(text)


def _without_controls(value: Any) -> Any:
    return type(value)(printable(value)) if isinstance(value, str) else value
