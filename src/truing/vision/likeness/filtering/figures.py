"""Report figures for a low-pass filter."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from truing.core.findings import Gallery, Picture, Series, Tile
from truing.core.scope import Scope
from truing.data.images import thumbnail
from truing.vision.likeness.filtering import spectra
from truing.vision.likeness.filtering.filters import QUADRANT, SIDE, Filter, Form
from truing.vision.likeness.study import Study, by_data_set

_EXAMPLES = 3
_SWEPT = {"error_consistency": "error consistency", "shape_bias": "shape bias", "accuracy": "accuracy"}
_GAIN_STRIDE = 4
_LOSS_POINTS = 40


def spectrum(gains: np.ndarray) -> Picture:
    per_degree = (spectra.FREQUENCIES / spectra.DEGREES).round(4).tolist()
    people = spectra.sensitivity(spectra.FREQUENCIES)
    return Picture(
        title="The filter against human contrast sensitivity",
        caption=f"In a glance of 200 ms (Kelly, 1979). The blur nearest to it has sigma {spectra.nearest_sigma():.2f}.",
        x_label="cycles a degree, with 3 degrees across the image",
        y_label="gain",
        x_scale="log",
        series=[
            Series(label="people", shape="line", x=per_degree, y=people.round(4).tolist()),
            Series(label="filter", shape="line", x=per_degree, y=gains.round(4).tolist(), stressed=True),
        ],
    )


def sweep(form: Form, plain: Mapping[str, float], tried: Mapping[float, Mapping[str, float]], best: float) -> Picture:
    figures = dict(sorted({0 if form == "blur" else SIDE: plain, **tried}.items()))
    lines = {label: {x: own[name] for x, own in figures.items() if name in own} for name, label in _SWEPT.items()}
    series = [
        Series(label=label, shape="line", x=list(line), y=list(line.values())) for label, line in lines.items() if line
    ]
    return Picture(
        title="Choosing the width",
        caption="On the images set aside for this, which the verification does not use.",
        x_label="sigma, in pixels" if form == "blur" else "size, in pixels",
        y_label="score",
        y_range=(0, 1),
        series=[*series, Series(label="chosen", x=[best], y=[tried[best]["error_consistency"]], stressed=True)],
    )


def gains(low_pass: Filter) -> Picture:
    half = torch.arange(0, QUADRANT, _GAIN_STRIDE)
    mirrored = torch.cat([half[1:].flip(0), half])
    return Picture(
        title="The learned gains",
        caption="By horizontal and vertical frequency, with the lowest in the centre.",
        cells=low_pass.values[mirrored][:, mirrored].double().round(decimals=3).tolist(),
    )


def losses(values: Sequence[float]) -> Picture:
    spans = np.array_split(np.arange(len(values)), min(_LOSS_POINTS, len(values)))
    means = [float(np.mean(np.asarray(values)[span])) for span in spans]
    series = Series(label="loss", shape="line", x=[float(span[-1] + 1) for span in spans], y=means)
    return Picture(title="Learning the filter", x_label="step", y_label="loss", series=[series])


def filtered_gallery(low_pass: Filter, study: Study, scope: Scope) -> Gallery:
    tiles = []
    for name, stimuli in list(by_data_set(scope.shuffled(study.stimuli)).items())[:_EXAMPLES]:
        images = (study.images[stimulus.id] for stimulus in stimuli)
        if image := next((image for image in images if image.fault() is None), None):
            given = image.open()
            given.thumbnail((SIDE, SIDE))
            seen = low_pass(torch.tensor(np.array(given)).permute(2, 0, 1).float()).permute(1, 2, 0)
            tiles.append(Tile(image=thumbnail(given), caption=name))
            tiles.append(Tile(image=thumbnail(seen.round().clamp(0, 255).byte().numpy()), caption=f"{name}, filtered"))
    return Gallery(title="What the model sees", tiles=tiles)
