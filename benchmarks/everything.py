"""Every check and repair at two sizes, as a command and from Python.

    python benchmarks/everything.py FOLDER [NAME ...]

The subjects are those of `truing demo`, which are kept in FOLDER, or else are drawn here. Times are CPU seconds.
"""

import os
import pkgutil
import shlex
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import usage_of, waited_for
from imblearn.over_sampling import SMOTE
from sklearn.datasets import make_classification

import truing
from truing.catalog import registry
from truing.core.components import Check, Repair
from truing.run.command_line import command_line
from truing.testing import community_graph, tiny_model, warehouses
from truing.tour import stops

ITEMS, ROWS, NODES, STEPS = 4, 2000, 500, 2
TRAINING = ("steps", "warm_start_steps", "finetune_steps")
# Those whose subjects have too few items, and what grows in their place.
GROWING = {
    "planning": {"samples": 1},
    "prompt-fidelity": {"images_per_prompt": 1},
    "async-sampler": {"images_per_prompt": 1},
    "forget": {"steps": 10},
}


def tables(scale):
    cells, classes = make_classification(2 * ROWS * scale, 8, n_informative=6, weights=[0.9], random_state=0)
    table = pd.DataFrame(cells).add_prefix("x").assign(outcome=classes)
    real = table[::2]
    oversampled, labels = SMOTE(random_state=0).fit_resample(real.drop(columns="outcome"), real.outcome)
    for name, rows in {"real": real, "other": table[1::2], "smote": oversampled.assign(outcome=labels)}.items():
        rows.to_csv(f"{name}.csv", index=False)


def graph(scale):
    np.savez("graph.npz", **community_graph(NODES * scale, degree=8))


def environment(scale):
    np.savez("warehouses.npz", **warehouses(sites=3 if scale == 1 else 5, stakeholders=3))


def models(scale):
    for folder in ("original", "copy"):
        for part in tiny_model(num_hidden_layers=2 * scale):
            part.save_pretrained(folder)


# Those that --limit does not make smaller.
DRAWN = {
    "disclosure": (tables, "other.csv", {"real": "real.csv"}),
    "smote-leakage": (tables, "smote.csv", {"label": "outcome"}),
    "rebalance": (tables, "real.csv", {"label": "outcome"}),
    "batching": (graph, "graph.npz", {"batch_sizes": "32,all", "fan_outs": "2,all", "steps": 25, "seeds": 2}),
    "quantile-fairness": (environment, "warehouses.npz", {}),
    "fair-policy": (environment, "warehouses.npz", {}),
    "conversion": (models, "copy", {"original": "original"}),
}


def in_a_child(action):
    """So that each run starts with the imports done, and with nothing else."""
    start = time.perf_counter()
    if not (pid := os.fork()):
        try:
            action()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(2)
        os._exit(0)
    return waited_for(pid, start, [0], action)


def prepared(folder, verb, name, scale):
    """The folder to run in, the subject and the options."""
    if name in DRAWN:
        (draw, subject, options), home = DRAWN[name], folder / f"{name}-{scale}"
        home.mkdir(exist_ok=True)
        with chdir(home):
            in_a_child(lambda: draw(scale))
        return home, subject, options
    found = (
        (stop, one) for stop in stops.ALL.values() for one in stop.commands if (one.verb, one.name) == (verb, name)
    )
    stop, command = next(found)
    (home := folder / stop.name).mkdir(exist_ok=True)
    with chdir(home):
        for file, make in stop.files.items():
            if not Path(file).exists():
                in_a_child(lambda file=file, make=make: make(home / file))
    steps = {option: STEPS * scale for option in TRAINING if option in command.options}
    sizes = {option: size * scale for option, size in GROWING.get(name, {"limit": ITEMS}).items()}
    method = {"method": "telling"} if name == "forget" else {}  # The default chooses its own steps.
    return home, command.subject, {**command.options, **method, **steps, "limit": ITEMS, **sizes}


def row(folder, verb, name):
    used = []
    for scale in (1, 10):
        home, subject, options = prepared(folder, verb, name, scale)
        with chdir(home), tempfile.TemporaryDirectory() as scratch:
            options = options | {"quiet": True, "cache": False, "out": f"{scratch}/python"}
            used.append(in_a_child(lambda: getattr(truing, verb)(name, subject, **options)))  # noqa: B023
            if scale == 1:
                line = command_line([verb, name, subject], options | {"out": f"{scratch}/command"})
                whole = usage_of([sys.executable, "-m", *shlex.split(line)])
    small, large = used
    times = [f"{one.cpu_seconds:.1f}" for one in (whole, small, large)]
    # The command's own peak would start from that of this process.
    memory = [f"{small.megabytes:,.0f}", f"{large.megabytes - small.megabytes:+,.0f}"]
    return [f"`{name}`", *times, f"{large.cpu_seconds / small.cpu_seconds:.1f}", *memory]


def main(folder, *names):
    (folder := Path(folder).absolute()).mkdir(exist_ok=True)
    os.environ |= {"OMP_NUM_THREADS": "1", "TRUING_REFUSAL_GRADER": "rules"}
    torch.set_num_threads(1)  # A forked child could not use its parent's threads.
    for module in pkgutil.walk_packages(truing.__path__, "truing."):
        if not module.name.endswith(("__main__", "worker", "inspect_tasks")):
            __import__(module.name)
    headings = ["Method", "Command", "Python", "Python, large", "Growth", "Peak MB", "MB more, large"]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|", flush=True)
    for role in (Check, Repair):
        for name, method in registry().all(role).items():
            if method.is_listed and (name in names or not names):
                print(f"| {' | '.join(row(folder, role.role, name))} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
