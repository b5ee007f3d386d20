"""Asynchronous sampling against its controls, on shared seeds: python async_sampler.py PAINTER WORK

PAINTER is the folder that shapes_painter.py wrote. A rule reads the images, so no scorer's errors enter.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from common import print_table
from shapes_painter import TAUGHT

import truing
from truing.core import progress, stats
from truing.core.evidence import Evidence
from truing.core.fingerprints import derive_seed
from truing.testing import shapes
from truing.vision.fidelity.sampling.sampler import Sampler
from truing.vision.fidelity.settings import SamplerOptions

SEEDS = 4
DRAWING = {"num_inference_steps": 50, "guidance_scale": 3, "eta": 1.0, "output_type": "np"}
ARMS = {
    "Ordinary DDIM": None,
    "Concave everywhere, 0.7": {"mask": "everywhere"},
    "Random mask, 0.7": {"mask": "random"},
    "AsynDM, 0.7": {},
    "AsynDM, 0.3": {"strength": 0.3},
}


def measure(pipeline, batch):
    prompts = [item.id for item in batch for _ in range(SEEDS)]
    seeds = [derive_seed(1, item.id, number) for item in batch for number in range(SEEDS)]
    images = pipeline(prompts, generator=[torch.Generator().manual_seed(seed) for seed in seeds], **DRAWING).images
    traces = getattr(pipeline, "trace", [None] * len(images))
    rows = [read(*parts) for parts in zip(prompts, images, traces, strict=True)]
    for start in range(0, len(rows), SEEDS):
        yield {name: [row[name] for row in rows[start : start + SEEDS]] for name in rows[0]}


def read(prompt, image, trace):
    tint = np.ptp(image, axis=-1)  # The true ground is grey, so any colour in it is noise.
    is_thing = tint > 0.3
    row = {"right": set(shapes.things_in(prompt)) <= set(shapes.things_seen(image))}
    row["noise"] = 255 * float(tint[~is_thing].mean())
    if trace:
        mask = (trace.strengths[1:] > 0).double().mean(0).numpy()
        row |= {"area": mask.mean(), "cover": mask[is_thing].mean() if is_thing.any() else 0.0}
    return row


def means(rows, name, prompts=shapes.PROMPTS):
    return np.array([np.mean(rows[prompt][name]) for prompt in prompts])


def change(rows, before, prompts=shapes.PROMPTS):
    """In points. The interval is over prompts, whose seeds are averaged first."""
    estimate = stats.mean(100 * (means(rows, "right", prompts) - means(before, "right", prompts)))
    return "" if rows is before else "{:+.1f} ({:+.1f} to {:+.1f})".format(estimate.value, *estimate.interval())


def main(painter, work):
    stock = truing.load(painter).pipeline
    stock.set_progress_bar_config(disable=True)
    work.mkdir(exist_ok=True)
    evidence, items, results = Evidence(work, "shapes"), [SimpleNamespace(id=one) for one in shapes.PROMPTS], {}
    for number, (arm, options) in enumerate(ARMS.items()):
        pipeline = stock if options is None else Sampler(SamplerOptions(**options)).apply(stock)
        with progress.shown():
            evidence.collect(str(number), items, lambda batch, p=pipeline: measure(p, batch), batch_size=6, label=arm)
        results[arm] = evidence.rows(str(number))
    ordinary, unseen = results["Ordinary DDIM"], [prompt for prompt in shapes.PROMPTS if prompt not in TAUGHT]
    print_table(
        ["Sampler", "Both right", "Change", "Taught", "Unseen", "Noise", "Mask's area", "Objects in the mask"],
        (
            [
                arm,
                f"{means(rows, 'right').mean():.1%}",
                change(rows, ordinary),
                *(f"{means(rows, 'right', prompts).mean():.1%}" for prompts in (TAUGHT, unseen)),
                f"{means(rows, 'noise').mean():.1f}",
                *("" if rows is ordinary else f"{means(rows, name).mean():.0%}" for name in ("area", "cover")),
            ]
            for arm, rows in results.items()
        ),
    )
    for control in ("Concave everywhere, 0.7", "Random mask, 0.7"):
        print(f"AsynDM, 0.7 against {control}: {change(results['AsynDM, 0.7'], results[control])}")
    print(f"{len(TAUGHT)} taught and {len(unseen)} unseen prompts")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
