"""The time, size and speed of hierarchical pruning: `python benchmarks/flexhinm.py [model|layers|file]`."""

import math
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import MODEL, data_file

import truing
from truing.compression.flexhinm.layout_search import choose_layout
from truing.compression.flexhinm.settings import FlexHinmOptions
from truing.compression.settings import FlexHinm, SparseGpt
from truing.compression.sparsity import Sparsity
from truing.core.scope import Scope
from truing.core.subjects import Transform
from truing.models.packed.linear import PackedLinear
from truing.models.packed.matrices import PackedMatrix

SHAPES = ((512, 1376), (1024, 2752), (4096, 11008))


def cpu_seconds(action, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = action()
        times.append(time.process_time() - start)
    return min(times), result


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def whole_model():
    model, text = truing.load(MODEL, dtype="bfloat16"), {"calibration": data_file("wikitext-2/valid.txt")}
    test = torch.tensor(model.encoder.plain(data_file("wikitext-2/test.txt").read_text()[:24_576])[:3072]).view(-1, 256)

    def perplexity(network):
        with torch.inference_mode():
            return math.exp(np.mean([network(rows, labels=rows, use_cache=False).loss for rows in test.split(2)]))

    print(f"Dense: perplexity {perplexity(model.network):.1f}, peak memory {peak_megabytes():,.0f} MB", flush=True)
    model.release()
    for name, settings, amount in (
        ("flexhinm-50", FlexHinm(**text), "50%"),
        ("sparsegpt-2:4", SparseGpt(**text), "2:4"),
        ("flexhinm-50 --no-update", FlexHinm(update=False, **text), "50%"),
    ):
        step = settings.build(Sparsity.parse(amount), model, Scope())
        with tempfile.TemporaryDirectory() as scratch:
            pruned = model.transformed(
                Transform("prune", lambda copy, step=step: step.apply(copy, Path(scratch)))
            ).load()
            seconds, _ = cpu_seconds(lambda pruned=pruned: pruned.network is None)
        found = f"perplexity {perplexity(pruned.network):.1f}, peak memory so far {peak_megabytes():,.0f} MB"
        print(f"{name}: {seconds:.0f} s, {found}", flush=True)
        pruned.release()


@torch.inference_mode()
def single_layers():
    for outputs, inputs in SHAPES:
        torch.manual_seed(0)
        weight = torch.randn(outputs, inputs)
        importance, random = weight.square() * torch.randn(inputs).exp(), np.random.default_rng(0)
        seconds, layout = cpu_seconds(partial(choose_layout, importance, inputs // 4, FlexHinmOptions(), random))
        size = PackedMatrix.of(weight.bfloat16(), layout).size / (2 * weight.numel())
        print(f"{outputs} x {inputs} at 75%: {seconds:.1f} s; packed in 16 bits, {size:.1%} of its bytes", flush=True)
        layer = PackedLinear(PackedMatrix.of(weight, layout))
        for tokens in (1, 128):
            given = torch.randn(tokens, inputs)
            dense, _ = cpu_seconds(partial(torch.nn.functional.linear, given, weight), 3)
            packed, _ = cpu_seconds(partial(layer, given), 3)
            print(f"  {tokens} tokens: dense {dense * 1e3:.2f} ms, packed {packed * 1e3:.2f} ms", flush=True)


def packed_file():
    options = {"method": "flexhinm", "sparsity": 0.75, "calibration_tokens": 256, "limit": 1, "reply_tokens": 4}
    with tempfile.TemporaryDirectory() as out:
        sizes = truing.repair("prune", MODEL, dtype="bfloat16", out=out, quiet=True, **options).artefact.details
        plain, packed = (truing.load(f"{out}/{name}", dtype="bfloat16").network for name in ("model", "packed"))
        pairs = zip(plain.state_dict().values(), packed.state_dict().values(), strict=True)
        same = all(torch.equal(one.view(torch.int16), other.view(torch.int16)) for one, other in pairs)
    print(f"{sizes['packed_bytes']:,} of {sizes['dense_bytes']:,} bytes at {sizes['sparsity']:.2%}; same bits: {same}")


if __name__ == "__main__":
    parts = {"model": whole_model, "layers": single_layers, "file": packed_file}
    for name in sys.argv[1:] or parts:
        parts[name]()
