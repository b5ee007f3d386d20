"""The cost of asynchronous sampling over the stock pipeline, at equal steps: python async_sampler.py [PIPELINE ...]

Without a pipeline it builds UNets with the layout of Stable Diffusion 2 and XL and random weights, on which time does
not depend. They are narrower than the real ones, so the sampler's part is larger. No image is decoded.
"""

import statistics
import sys
import time

import torch

import truing
from truing.testing import tiny_pipeline
from truing.vision.fidelity.sampling.sampler import Sampler
from truing.vision.fidelity.settings import SamplerOptions

ROUNDS, STEPS = 7, 10
PROMPT = "a red fox riding a bicycle"
SHAPE = {"sample_size": 32, "layers_per_block": 2, "norm_num_groups": 32}
LAYOUTS = {
    "sd2": {"block_out_channels": [64, 128, 256, 256], "attention_head_dim": [1, 2, 4, 4]},
    "sdxl": {
        "block_out_channels": [64, 128, 256],
        "attention_head_dim": [1, 2, 4],
        "transformer_layers_per_block": [1, 2, 10],
    },
}


def seconds(pipeline):
    clock = time.process_time if pipeline.device.type == "cpu" else time.perf_counter
    start, generator = clock(), torch.Generator().manual_seed(0)
    pipeline(PROMPT, num_inference_steps=STEPS, eta=1.0, generator=generator, output_type="latent").images.cpu()
    return clock() - start


def compare(name, stock):
    stock.set_progress_bar_config(disable=True)
    pair = (stock, Sampler(SamplerOptions()).apply(stock))
    seconds(stock)
    rounds = []
    for number in range(ROUNDS):  # Each goes first in turn.
        taken = {one: seconds(one) for one in (pair if number % 2 else pair[::-1])}
        rounds.append([taken[one] for one in pair])
    ratios = sorted(ours / theirs for theirs, ours in rounds)
    theirs, ours = (statistics.median(column) / STEPS for column in zip(*rounds, strict=True))
    print(
        f"{name}, {stock.unet.num_parameters() / 1e6:.0f}M: {theirs:.3f} s a step, and {ours:.3f} s asynchronously. "
        f"Ratio {statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})",
        flush=True,
    )


if __name__ == "__main__":
    for name in sys.argv[1:]:
        compare(name, truing.load(name, ddim=True).pipeline)
    for family in () if sys.argv[1:] else LAYOUTS:
        compare(family, tiny_pipeline(family, **SHAPE, **LAYOUTS[family]))
