"""`quantize` beside `llama-quantize`, at equal sizes: `python experiments/quantize.py FOLDER`.

Needs llama.cpp's `llama-quantize` and `llama-imatrix` on PATH. It shares FOLDER with fault_zoo.py, and draws
FOLDER/quantize.png.
"""

import json
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import torch
from common import data_file, print_table
from fault_zoo import kept, quantized, shop_prompts
from matplotlib.figure import Figure
from support_assistant import DATA, tune

import truing
from truing.compression.drift.fidelity import Exchange, Fidelity
from truing.data.prompts import read_prompts

TYPES = ("Q4_K_M", "Q3_K_M")
METHODS = ("llama-quantize", "with WikiText's imatrix", "truing")
STOCK = "HuggingFaceTB/SmolLM2-360M-Instruct"


def instructions(name):
    rows = map(json.loads, data_file(f"self-instruct-human/{name}.jsonl").read_text().splitlines())
    texts = (f"{row['instruction']}\n\n{row['input']}".strip() for row in rows)
    return [text for text in texts if len(text) < 300][:96]


def with_imatrix(model, folder, kind):
    """From 32 chunks of 512 tokens, with the output head."""
    base, matrix, file = quantized(model, folder, "F32"), folder / "imatrix.gguf", folder / f"{kind}-imatrix.gguf"
    if not matrix.exists():
        options = ["--chunks", "32", "--process-output", "--no-ppl", "-t", str(torch.get_num_threads())]
        command = ["llama-imatrix", "-m", base, "-f", data_file("wikitext-2/valid.txt"), "-o", matrix, *options]
        subprocess.run(command, check=True, capture_output=True)
    subprocess.run(["llama-quantize", "--imatrix", matrix, base, file, kind], check=True, capture_output=True)
    return file


def results(model, folder, options, held_out):
    @cache
    def fidelity():
        original, prompts = truing.load(model), read_prompts(held_out)
        replies = zip(prompts, original.reply(prompts, 64), strict=True)
        return Fidelity(original, [Exchange(one.id, one, to.raw or to.text, not to.cut_off) for one, to in replies])

    def ours(kind):
        size, out = quantized(model, folder, kind).stat().st_size, folder / f"quantize-{kind}"
        return out / truing.repair("quantize", model, max_size=size, out=out, **options).artefact.path

    def measure(make, kind):
        file = make(kind)
        rows = [*fidelity().measure(truing.load(file), fidelity().exchanges)]
        kl = fmean(value for row in rows for value in row["kl"])
        overturned = f"{sum(bool(row['overturned']) for row in rows)} of {len(rows)}"
        return {"MB": file.stat().st_size / 1e6, "kl": kl, "overturned": overturned}

    folder.mkdir(exist_ok=True)
    makers = (partial(quantized, model, folder), partial(with_imatrix, model, folder), ours)
    return {
        (kind, method): kept(folder / f"{kind} {method}.json", partial(measure, make, kind))
        for kind in TYPES
        for method, make in zip(METHODS, makers, strict=True)
    }


def draw(models, path):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (label, found) in zip(figure.subplots(1, len(models)), models.items(), strict=True):
        for method in METHODS:
            points = sorted((found[kind, method]["MB"], found[kind, method]["kl"]) for kind in TYPES)
            axes.plot(*zip(*points, strict=True), "o-", label=method)
        axes.set(title=label, xlabel="MB", ylabel="mean KL divergence", yscale="log")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main(folder):
    tune(folder / "support")
    shop = [json.loads(line) for name in ("faq", "tools") for line in (DATA / f"{name}_heldout.jsonl").open()]
    own = {"calibration": DATA / "train.jsonl", "prompts": shop_prompts("allow_en.txt", "allow_de.txt"), "limit": 32}
    models = {
        "Support assistant": results(folder / "support" / "merged", folder / "tuned", own, shop),
        "SmolLM2-360M": results(
            STOCK, folder / "360M", {"prompts": instructions("seed_tasks"), "limit": 32}, instructions("user_oriented")
        ),
    }
    draw(models, folder / "quantize.png")
    print_table(
        ["Model", "Size of", "Method", "MB", "KL divergence", "Of plain", "Overturned"],
        (
            (label, kind, method, f"{one['MB']:.1f}", f"{one['kl']:.2g}", f"{ratio:.2f}", one["overturned"])
            for label, found in models.items()
            for (kind, method), one in found.items()
            for ratio in [one["kl"] / found[kind, METHODS[0]]["kl"]]
        ),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
