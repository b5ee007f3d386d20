"""How near each method comes to retraining, on scikit-learn's digits: `python experiments/forget_classifiers.py FILE`.

Prints the tables of docs/forgetting-classifiers.md. Each finished run is stored in FILE, so a repeated command goes on.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import print_table
from sklearn.datasets import load_digits
from torch import nn

import truing
from truing.unlearning.methods import lr_controller

SEEDS = range(14, 19)  # The defaults were chosen on seeds 1 to 3.
TRAINING_ROWS = 1000
FIGURES = ("unlearning_accuracy", "retain_accuracy", "test_accuracy", "mia_efficacy")
REMOVALS = ("classes", "group", "rows")
MORE_ROWS = "rows, four times as many"
METHODS = {f"`{name}`": {"method": name} for name in ("auto", "ugradsl", "ugradsl-plus")}
METHODS |= {"`ugradsl`, adaptive": {"method": "ugradsl", "smoothing": "adaptive"}}
METHODS |= {f"`{name}`": {"method": name} for name in ("salun", "ofmu", "npo", "graddiff", "ga", "finetune")}


def trained(rows, seed):
    """A perceptron that has learnt its rows by heart, and the time that took."""
    began = time.process_time()
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, int(rows["classes"][0])))
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(150 if len(rows["label"]) <= TRAINING_ROWS else 300):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(torch.tensor(rows["inputs"])), torch.tensor(rows["label"])).backward()
        optimizer.step()
    return network, time.process_time() - began


def scenario(removal, seed):
    """The training rows, those that stay, and the options that say so."""
    random = np.random.default_rng(seed)
    pixels, digits = load_digits(return_X_y=True)
    removal, copies = ("rows", 4) if removal == MORE_ROWS else (removal, 1)
    pixels, digits = np.tile(pixels, (copies, 1)), np.tile(digits, copies)
    order = random.permutation(len(digits))
    # On clean digits a model does nearly as well on unseen rows, and would have little to forget of single ones.
    pixels = pixels[order] / 16 + random.normal(0, 0.35 if removal == "rows" else 0, pixels.shape)
    classes, positions = 5 if removal == "group" else 10, np.arange(len(digits))
    rows = {"inputs": pixels.astype(np.float32), "label": digits[order] % classes, "digit": digits[order]}
    rows |= {
        "tenth": np.where(positions < copies * TRAINING_ROWS, positions % 10, -1),
        "classes": np.full(len(digits), classes),
    }
    column = "tenth" if removal == "rows" else "digit"
    data, test, retain = (
        {name: values[chosen] for name, values in rows.items()}
        for chosen in (rows["tenth"] >= 0, rows["tenth"] < 0, (rows["tenth"] >= 0) & (rows[column] != seed % 10))
    )
    return data, retain, {"data": data, "holdout": test, "where": f"{column}={seed % 10}", "removal": removal}


def summary(finding, seconds):
    values = {name: 100 * finding.metrics[name].value for name in (*FIGURES, "average_gap")}
    return values | {"verdict": finding.verdict, "summary": finding.summary, "seconds": seconds}


def runs(removal, seed, done):
    methods = {"`auto`": METHODS["`auto`"]} if removal == MORE_ROWS else METHODS
    if not {"Retrained again", *methods} - done:
        return
    data, retain, options = scenario(removal, seed)
    (original, _), (reference, _), (again, seconds) = map(
        trained, (data, retain, retain), range(3 * seed, 3 * seed + 3)
    )
    options |= {"reference": reference, "seed": seed, "quiet": True}
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, method) in enumerate(methods.items()):
            if name not in done:
                report = truing.repair("forget", original, out=f"{folder}/{number}", **options, **method)
                yield "Original", summary(report.finding("recall", stage="original"), 0)
                details = report.artefact.details
                spent = sum(training["seconds"] for training in details.get("tried", details["rounds"]))
                yield name, summary(report.finding("recall"), spent)
        report = truing.check("recall", again, out=f"{folder}/again", **options)
        yield "Retrained again", summary(report.finding("recall"), seconds)


def cells(results, name, removal):
    seeds = [results[removal, seed, name] for seed in SEEDS]
    gaps = [run["average_gap"] for run in seeds]
    passes = sum(run["verdict"] == "pass" for run in seeds)
    seconds = np.mean([run["seconds"] for run in seeds])
    return [f"{np.mean(gaps):.1f} ± {np.std(gaps, ddof=1):.1f}", passes, f"{seconds:.2f}" if seconds else ""]


def main(file):
    torch.set_num_threads(1)
    lr_controller.clock = time.process_time
    stored = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
    results = {tuple(key): result for key, result in stored}
    for seed in SEEDS:
        for removal in (*REMOVALS, MORE_ROWS):
            for name, result in runs(removal, seed, {key[2] for key in results if key[:2] == (removal, seed)}):
                results[removal, seed, name] = result
                with file.open("a") as lines:
                    print(json.dumps([[removal, seed, name], result]), file=lines)
    for names, removals in (
        (["Original", "Retrained again", *METHODS], REMOVALS),
        (["Original", "Retrained again", "`auto`"], [MORE_ROWS]),
    ):
        headings = [heading for removal in removals for heading in (f"Gap, `{removal}`", "Passes", "Seconds")]
        rows = [[name, *(cell for removal in removals for cell in cells(results, name, removal))] for name in names]
        print_table(["Method", *headings], rows)
    names = ("Original", "Retrained again", "`auto`", "`ugradsl`, adaptive", "`salun`", "`ofmu`")
    means = {name: [np.mean([results["rows", seed, name][one] for seed in SEEDS]) for one in FIGURES] for name in names}
    print_table(
        ["`rows`", "UA", "RA", "TA", "MIA"], ([name, *(f"{x:.1f}" for x in row)] for name, row in means.items())
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
