"""Likeness to people against the width of a blur, with a high-pass control; then the repair, on held-out objects.

`python experiments/low_pass.py resnet|siglip FOLDER` keeps its runs in FOLDER, and continues there if stopped.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from common import data_file, print_table

import truing
from truing.vision.likeness.filtering.filtered import with_filter
from truing.vision.likeness.filtering.filters import QUADRANT, SIDE, Filter
from truing.vision.likeness.filtering.spectra import sensitivity_filter

MODELS = {"resnet": "microsoft/resnet-50", "siglip": "google/siglip-base-patch16-224"}
IMAGES_A_SET = {"resnet": 320, "siglip": 1280}
SIGMAS = {"resnet": (1, 1.5, 2.5, 4), "siglip": (2.5,)}  # That is the paper's width.
# Short runs, so the rate is raised until the gains can reach zero.
REPAIRS = {
    "resnet": [{"method": "blur", "sigma": SIGMAS["resnet"]}, {"method": "learned", "steps": 200, "rate": 0.02}],
    "siglip": [],
}
HEADINGS = ["Filter", "Error consistency", "Its change", "Shape bias", "Shape : texture", "Accuracy"]


def high_pass(sigma):
    """What a blur removes, with the mean colour kept."""
    cycles = np.hypot(*np.ogrid[:QUADRANT, :QUADRANT]) / SIDE
    return Filter("fourier", torch.tensor(1 - np.exp(-2 * (np.pi * sigma * cycles) ** 2)).float())


def ranged(found, digits, sign=""):
    return "{:{form}} ({:{form}} to {:{form}})".format(found.value, found.low, found.high, form=f"{sign}.{digits}f")


def row(label, finding, change):
    metrics = finding.metrics
    figures = [ranged(metrics["error_consistency"], 3), ranged(change, 3, "+") if change else ""]
    return [
        label,
        *figures,
        ranged(metrics["shape_bias"], 2),
        finding.tables[0].rows[0][-1],
        ranged(metrics["accuracy"], 2),
    ]


def sweep(name, model, folder, options):
    filters = {"none": None} | {f"blur {sigma}": Filter.of_width("blur", sigma) for sigma in SIGMAS[name]}
    if name == "resnet":
        filters |= {"resize 64": Filter.of_width("resize", 64), "contrast sensitivity": sensitivity_filter()}
    filters["high-pass 2.5"] = high_pass(2.5)
    runs = {
        label: truing.check("human-likeness", with_filter(one, model) if one else model, out=folder / label, **options)
        for label, one in filters.items()
    }
    differences = truing.compare(*runs.values(), metric=["error_consistency"]).differences
    changes = {Path(difference.run).name: difference.change for difference in differences}
    print_table(HEADINGS, [row(label, run.findings[0], changes.get(label)) for label, run in runs.items()])
    print("People:", runs["none"].findings[0].tables[0].rows[1])


def repairs(name, model, folder, options):
    for settings in REPAIRS[name]:
        report = truing.repair("low-pass", model, out=folder / settings["method"], **settings, **options)
        before, after = report.findings
        rows = [row("none", before, None), row(settings["method"], after, after.metrics["consistency_change"])]
        print_table(HEADINGS, rows)
        print(report.artefact.summary, report.verdict, ranged(after.metrics["accuracy_change"], 3, "+"), flush=True)


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2]) / sys.argv[1]
    model = truing.load(MODELS[name], dtype="bfloat16", batch_size=8)
    data = {"images": data_file("texture-vs-shape"), "humans": data_file("model-vs-human/raw-data.tar.xz")}
    for part in (sweep, repairs):
        part(name, model, folder, data | {"limit": IMAGES_A_SET[name]})
