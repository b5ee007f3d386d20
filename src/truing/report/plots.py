"""Plots as SVG text, and heat-map overlays as PNG. They use no global matplotlib state, so notebooks are unaffected."""

import io
import itertools
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import FuncFormatter, MaxNLocator

from truing.core.escaping import printable
from truing.core.findings import Metric, Picture, Series
from truing.core.wording import number

_COLOURS = {"pass": "#1a7f4b", "fail": "#c0352b", "inconclusive": "#a86500"}
_NEUTRAL, _TEXT_COLOUR, _GRID_COLOUR = "#3d5a80", "#39424e", "#d5dae1"
_SERIES_COLOURS = (_NEUTRAL, "#8fa8c8", "#2a9d8f", "#7b6ba8")
_MAX_TICK_CHARACTERS = 48
_MAX_LABELLED_CELLS = 6
_STYLE = {"svg.hashsalt": "truing", "svg.fonttype": "none", "font.size": 9, "text.parse_math": False}


def interval_plot(rows: dict[str, Metric], width: float = 3.5) -> str:
    """One metric across the states of a subject: a dot for each value, a bar for its interval, and the limit."""
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, 0.42 + 0.27 * len(rows)), layout="constrained")
        axes = figure.subplots()
        for row, metric in enumerate(rows.values()):
            _draw_interval(axes, row, metric)
        unit = next(iter(rows.values())).unit
        if unit != "number":
            axes.axvline(0, color=_GRID_COLOUR, linewidth=1, zorder=0)
        axes.set_yticks(range(len(rows)), [printable(name) for name in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.margins(x=0.08)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(round(value, 10), unit)))
        axes.tick_params(length=0, colors=_TEXT_COLOUR)
        axes.grid(axis="x", color=_GRID_COLOUR, linewidth=0.5)
        axes.set_axisbelow(True)
        axes.spines[:].set_visible(False)
        return _as_svg(figure)


def picture_plot(picture: Picture) -> str:
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5, 4.4 if picture.x_names else 3.6), layout="constrained")
        axes = figure.subplots()
        if picture.cells:
            cells = np.array(picture.cells, dtype=float)
            lowest = np.nanmin(cells, initial=0)  # A scale that left out zero would make small differences look large.
            heat = axes.imshow(cells, cmap="Blues", aspect="auto", interpolation="none", vmin=lowest)
            figure.set_figheight(min(figure.get_figheight(), 1.6 + 0.5 * len(cells)))
            figure.colorbar(heat, ax=axes).outline.set_visible(False)
            if max(cells.shape) <= _MAX_LABELLED_CELLS:
                _label_cells(axes, cells, np.asarray(heat.norm(cells)))
        bars = [series for series in picture.series if series.shape == "bars"]
        for series, calm in zip(picture.series, itertools.cycle(_SERIES_COLOURS)):
            _draw_series(axes, series, _COLOURS["fail"] if series.stressed else calm, bars)
        if picture.y_range:
            axes.update_datalim([(0, end) for end in picture.y_range], updatex=False)
        if picture.x_scale == "log":
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.xaxis.set_minor_formatter(FuncFormatter(lambda value, _: _between_decades(value, *axes.get_xlim())))
        axes.autoscale_view()
        axes.set(xlabel=printable(picture.x_label), ylabel=printable(picture.y_label))
        if not (picture.x_label or picture.y_label):
            axes.set(xticks=[], yticks=[])
        if names := [printable(name) for name in picture.x_names]:
            slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
            axes.set_xticks(range(len(names)), names, **(slant if len("".join(names)) > _MAX_TICK_CHARACTERS else {}))
        if names := [printable(name) for name in picture.y_names]:
            axes.set_yticks(range(len(names)), names)
        axes.tick_params(which="both", length=0, colors=_TEXT_COLOUR)
        axes.spines[:].set_color(_GRID_COLOUR)
        if picture.series:
            figure.legend(loc="outside lower center", ncols=3, frameon=False)
        return _as_svg(figure)


def heat_overlay(heat: list[list[float]], low: float, high: float) -> bytes:
    """One pixel for each cell. The page stretches it over a gallery's tile."""
    shares, file = (np.array(heat) - low) / (high - low or 1), io.BytesIO()
    imsave(file, mpl.colormaps["inferno"](shares.clip(0, 1)), format="png", origin="upper", metadata={"Software": ""})
    return file.getvalue()


def _label_cells(axes: Axes, cells: np.ndarray, darkness: np.ndarray) -> None:
    for row, column in np.argwhere(np.isfinite(cells)):
        colour = "white" if darkness[row, column] > 0.6 else _TEXT_COLOUR
        axes.text(column, row, number(float(f"{cells[row, column]:.3g}")), color=colour, ha="center", va="center")


def _between_decades(value: float, low: float, high: float) -> str:
    """A short log axis needs labels of its own at 2 and 5. Matplotlib's are formulas, which are not typeset here."""
    is_labelled = high < 3 * low or (high < 100 * low and f"{value:e}"[0] in "25")
    return f"{value:g}" if is_labelled else ""


def _draw_series(axes: Axes, series: Series, colour: str, bars: list[Series]) -> None:
    style: dict[str, Any] = {"color": colour, "label": printable(series.label)}
    x = np.array(series.x)
    if series.shape == "segments":
        ends = list(zip(series.x, series.y, strict=True))
        axes.add_collection(LineCollection(list(zip(ends[::2], ends[1::2], strict=True)), linewidths=0.7, **style))
    elif series.shape == "bars":
        # Bars at one position stand side by side.
        gaps = np.diff(np.unique([position for other in bars for position in other.x]))
        width = 0.85 * (gaps.min() if len(gaps) else 1) / len(bars)
        x = x + width * (bars.index(series) - (len(bars) - 1) / 2)
        axes.bar(x, series.y, width, **style)
    elif series.shape == "line":
        axes.plot(x, series.y, linewidth=1.5, **style)
    else:
        axes.plot(x, series.y, "o", markersize=5 if series.stressed or series.low else 2, **style)
    if series.low and series.shape == "line":
        axes.fill_between(x, series.low, series.high, color=colour, alpha=0.15, linewidth=0)
    elif series.low:
        axes.vlines(x, series.low, series.high, color=_TEXT_COLOUR, linewidth=1)


def _draw_interval(axes: Axes, row: int, metric: Metric) -> None:
    colour = _COLOURS.get(metric.verdict, _NEUTRAL)
    if metric.low is not None and metric.high is not None:
        axes.plot([metric.low, metric.high], [row, row], color=colour, linewidth=4, alpha=0.35)
    if metric.value is not None:
        axes.plot(metric.value, row, "o", color=colour, markersize=6)
    ends = (metric.limit.min, metric.limit.max) if metric.limit else ()
    for position, style in [*((end, "--") for end in ends), (metric.control, ":")]:
        if position is not None:
            axes.plot([position] * 2, [row - 0.5, row + 0.5], style, color=_TEXT_COLOUR, linewidth=1)


def _as_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None}, transparent=True)
    return text.getvalue()
