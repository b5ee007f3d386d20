"""OFMU's two terms at fixed learning rates, by retention at equal forgetting: `python experiments/ofmu_terms.py FILE`.

Each finished seed is stored in FILE, so a repeated command goes on.
"""

import json
import sys
import tempfile
from contextlib import suppress
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from common import print_table
from forget_classifiers import scenario, trained

import truing
from truing.core import stats
from truing.unlearning.methods import ofmu
from truing.unlearning.methods.ofmu import BilevelOptimization

SEEDS = range(30, 50)
RATES, SIMILARITY_WEIGHTS, PENALTIES = (3e-3, 1e-2), (0, 0.1, 1), (0, 0.01, 0.1)
STEPS, ROUND, FORGOTTEN = 300, 6, 0.2


class Forgotten(BaseException):
    """Ends a run, whose saved file is not needed."""


def accuracy(network, rows, chosen):
    with torch.no_grad():
        return float((network(torch.tensor(rows["inputs"][chosen])).argmax(1).numpy() == rows["label"][chosen]).mean())


def retention(network, options, seed, beta, **settings):
    """The test accuracy on the other digits, interpolated between rounds to where the forget rows' falls to 20%."""
    data, test, digit, curve = options["data"], options["holdout"], seed % 10, []
    updates = BilevelOptimization.updates

    def watched(self, network, context):
        if not context.step % ROUND:
            curve.append(
                (accuracy(network, data, data["digit"] == digit), accuracy(network, test, test["digit"] != digit))
            )
            if curve[-1][0] <= FORGOTTEN:
                raise Forgotten
        return updates(self, network, context)

    # From the first step on, the similarity stops all forgetting. From the default's loss of 0.5, it hardly acts.
    weighted = patch.multiple(ofmu, _DEFAULT_SIMILARITY_WEIGHT=beta, _MIN_LOSS_FOR_SIMILARITY=0.05)
    with tempfile.TemporaryDirectory() as out, weighted, patch.object(BilevelOptimization, "updates", watched):
        with suppress(Forgotten):
            truing.repair("forget", network, method="ofmu", steps=STEPS, out=out, quiet=True, **options, **settings)
            return None
        return 100 * float(np.interp(FORGOTTEN, *zip(curve[-1], curve[-2], strict=True)))


def one_seed(seed):
    data, _, options = scenario("group", seed)
    network, _ = trained(data, seed)
    return {
        f"{beta} {rho} {rate}": retention(network, options, seed, beta, penalty=rho, rate=rate)
        for beta, rho, rate in product(SIMILARITY_WEIGHTS, PENALTIES, RATES)
    }


def cell(runs, beta, rho, rate):
    pairs = [(run[f"{beta} {rho} {rate}"], run[f"0 0 {rate}"]) for run in runs]
    pairs = [pair for pair in pairs if None not in pair]
    short = f", {len(pairs)} seeds" * (len(pairs) < len(runs))
    if len(pairs) < 3:
        return f"forgets on {len(pairs)} seeds"
    if not (beta or rho):
        return f"{np.mean([own for own, _ in pairs]):.1f}%{short}"
    gain = stats.mean([own - plain for own, plain in pairs])
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(gain.value, *gain.interval()) + short


def main(file):
    runs = json.loads(file.read_text()) if file.exists() else []
    for seed in SEEDS[len(runs) :]:
        runs.append(one_seed(seed))
        file.write_text(json.dumps(runs))
    terms = product(SIMILARITY_WEIGHTS, PENALTIES)
    print_table(
        ["Similarity weight", "Penalty", *(f"Rate {rate}" for rate in RATES)],
        ([beta, rho, *(cell(runs, beta, rho, rate) for rate in RATES)] for beta, rho in terms),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
