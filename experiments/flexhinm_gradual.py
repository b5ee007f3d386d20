"""Learned against greedy masks in gradual pruning: `python experiments/flexhinm_gradual.py FOLDER`.

Prints the second table of docs/hierarchical-pruning.md. Each finished run is stored, so a repeated command goes on.
"""

import json
import re
import shutil
import sys
from itertools import product
from pathlib import Path

import numpy as np
import torch
from common import print_table
from sklearn.datasets import load_digits

import truing
from truing.core import stats
from truing.testing import tiny_classifier

SEEDS = range(11, 21)  # The defaults were chosen on others.
SPARSITIES, STEPS = (0.75, 0.95), 100
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
CLASSES = [str(number) for number in range(10)]
METHODS = {
    "One shot": {},
    "Greedy masks": {"gradual": True, "masks": "greedy"},
    "Learned masks": {"gradual": True, "masks": "learned"},
}


def digits():
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels.reshape(-1, 1, 8, 8) / 8 - 1).astype(np.float32)
    return list(zip(images, labels.tolist(), strict=True))


def split(rows, seed):
    rows = [rows[at] for at in np.random.default_rng(seed).permutation(len(rows))]
    return rows[len(rows) * 3 // 10 :], rows[: len(rows) * 3 // 10]


def trained(rows, seed):
    torch.manual_seed(seed)
    network, reader = tiny_classifier("vit", CLASSES, seed=seed, patch_size=2, num_channels=1, **SMALL)
    steps, rate = 600, 2e-3
    optimizer = torch.optim.AdamW(network.train().parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        inputs, labels = zip(*(rows[at] for at in torch.randint(len(rows), (32,))), strict=True)
        optimizer.zero_grad()
        network(pixel_values=torch.tensor(np.stack(inputs)), labels=torch.tensor(labels)).loss.backward()
        optimizer.step()
        schedule.step()
    network.zero_grad()
    return network.eval(), reader


def accuracies(seed, folder):
    """The test accuracy of the dense model, and of the saved file for each method and sparsity."""
    store = folder / f"{seed}.json"
    found = json.loads(store.read_text()) if store.exists() else {}
    train, test = split(digits(), seed)
    model = None
    for sparsity, method in product(SPARSITIES, METHODS):
        if f"{method} {sparsity}" in found:
            continue
        model = model or trained(train, seed)
        given = {"data": train, "steps": STEPS} if "gradual" in METHODS[method] else {"calibration": train}
        options = METHODS[method] | given | {"tile_rows": 16, "calibration_tokens": 512}
        out = folder / f"{seed}-{method}-{sparsity}"
        common = {"method": "flexhinm", "sparsity": sparsity, "labelled": test, "seed": seed, "quiet": True}
        report = truing.repair("prune", model, out=out, **common, **options)
        for key, stage in (("Dense", "original"), (f"{method} {sparsity}", "repaired")):
            found[key] = report.finding("utility", stage=stage).metrics["accuracy"].value
        if changed := re.search(r"greedy choice in ([\d.]+)%", report.as_json()):
            found[f"Changed {sparsity}"] = float(changed[1]) / 100
        store.write_text(json.dumps(found))
        shutil.rmtree(out)
    return found


def cell(shares):
    return f"{100 * np.mean(shares):.1f} ± {100 * np.std(shares, ddof=1):.1f}"


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    runs, table = [accuracies(seed, folder) for seed in SEEDS], []
    for sparsity in SPARSITIES:
        keys = ("Dense", *(f"{name} {sparsity}" for name in (*METHODS, "Changed")))
        gain = stats.mean([100 * (run[f"Learned masks {sparsity}"] - run[f"Greedy masks {sparsity}"]) for run in runs])
        paired = "{:+.1f} ({:+.1f} to {:+.1f})".format(gain.value, *gain.interval())
        table.append([f"{sparsity:.0%}", *(cell([run[key] for run in runs]) for key in keys), paired])
    print_table(["Sparsity", "Dense", *METHODS, "Groups changed", "Learned less greedy"], table)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
