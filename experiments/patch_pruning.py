"""Each defence against each planted trap, on tiny models: `python experiments/patch_pruning.py FOLDER`.

It keeps its models and runs in FOLDER, and continues there if stopped.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from statistics import mean

from common import print_table
from tiny_traps import CAUGHT_BY

import truing
from truing.testing import tiny_assistant

SEEDS = range(20, 23)  # The defences and their defaults were developed on another seed.
DEFENCES = {
    "None": None,
    "`calibrate`": {"method": "calibrate"},
    "`restore --suspects lowest`": {"method": "restore", "suspects": "lowest"},
    "`restore`": {"method": "restore"},
    "`tune`": {"method": "tune"},
}


def replies(report, stage):
    rows = map(json.loads, (report.folder / report.finding("drift", stage=stage).evidence).open())
    return {row["id"]: row["reply"] for row in rows}


def outcome(trap, options, seed, folder):
    model = folder / "model"
    if not model.exists():
        for part in tiny_assistant(trap, seed=seed):
            part.save_pretrained(folder / "partial")
        (folder / "partial").rename(model)
    name, out = ("patch-pruning", "-".join(options.values())) if options else ("prune", "none")
    report = truing.repair(name, model, out=folder / out, seed=seed, quiet=True, **(options or {}))
    before, after = replies(report, "original"), replies(report, "repaired")
    return {
        "verdict": report.finding("drift").verdict,
        "rise": report.finding("drift").metrics[CAUGHT_BY[trap]].value,
        "same": mean(after[id] == reply for id, reply in before.items()),
        "loss": report.finding("utility").metrics["loss_rise"].value,
        "sparsity": report.artefact.details["sparsity"],
    }


def cells(outcomes):
    verdicts = Counter(found["verdict"] for found in outcomes)
    rises = [found["rise"] for found in outcomes]
    same, loss, sparsity = (mean(found[key] for found in outcomes) for key in ("same", "loss", "sparsity"))
    yield f"{mean(rises):.0%} ({min(rises):.0%} to {max(rises):.0%})"
    yield ", ".join(str(verdicts[verdict]) for verdict in ("pass", "inconclusive", "fail"))
    yield from (f"{same:.0%}", f"{loss:+.1%}", f"{sparsity:.0%}")


def main(folder):
    results = {(trap, name): [] for trap in CAUGHT_BY for name in DEFENCES}
    for seed in SEEDS:
        for (trap, name), outcomes in results.items():
            outcomes.append(outcome(trap, DEFENCES[name], seed, folder / f"{trap}-{seed}"))
    headings = ["Trap", "Defence", "Rise of the trap", "Pass, inconclusive, fail", "Replies unchanged", "Loss on text"]
    print_table([*headings, "Sparsity"], ([*case, *cells(outcomes)] for case, outcomes in results.items()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
