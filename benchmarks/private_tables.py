"""Private tables beside AIM and MST: `python benchmarks/private_tables.py PEER_PYTHON [METHOD | TABLE | EPSILON ...]`.

PEER_PYTHON has dpmm. Every method gets the same rows and bounds, and keeps the class shares. SUPPORT2 needs survset.
"""

import runpy
import sys
import tomllib
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd
from common import data_file, peer_process, timed
from sklearn.metrics import roc_auc_score

from truing.data.tables import read_table
from truing.privacy.rebalancing.bounds import read_bounds
from truing.privacy.rebalancing.classifier import class_probabilities
from truing.privacy.rebalancing.domains import Range
from truing.privacy.rebalancing.fidelity import Fidelity, implausible_share
from truing.privacy.rebalancing.mechanisms import Curator
from truing.privacy.rebalancing.split import split_table
from truing.privacy.rebalancing.synthesis import synthesize
from truing.privacy.rebalancing.template import draft_bounds

RELEASES = runpy.run_path(str(Path(__file__).parents[1] / "experiments/releases.py"))
LABEL = RELEASES["LABEL"]
METHODS = ("real", "truing", "truing --delta", "MST", "AIM")
SEEDS, EPSILONS, DELTA = range(100, 105), (1, 5), 1e-6
PATIENT_COLUMNS = ["age", "scoma", "meanbp", "hrt", "resp", "temp", "crea", "sex", "dzgroup"]
CELLS_IN_A_PEER_BIN = 4  # 16 bins for a range.


def tables():
    """Each with the number of rows to learn from. The rest are the test set."""
    yield "SUPPORT2", RELEASES["support2"]()[[*PATIENT_COLUMNS, LABEL]], 1500
    yield "car_eval", RELEASES["car_eval"](), 1152
    yield "mammography", pd.read_csv(data_file("imbalanced/mammography.csv")).rename(columns={"target": LABEL}), 7500


def by_peer(peer, method, real, bounds, epsilon):
    rng = np.random.default_rng()
    widths = {name: CELLS_IN_A_PEER_BIN if isinstance(one, Range) else 1 for name, one in bounds.columns.items()}
    sizes, cells = {}, {}
    for name, domain in bounds.columns.items():
        bins, encoded = -(-domain.size // widths[name]), domain.encode(real[name])
        sizes[name] = bins + domain.missing
        cells[name] = np.where(encoded == domain.size, sizes[name] - 1, encoded // widths[name]).tolist()
    made, columns = peer(method=method, cells=cells, sizes=sizes, epsilon=epsilon, delta=DELTA), {}
    for name, domain in bounds.columns.items():
        fine = np.array(made[name]) * widths[name] + rng.integers(widths[name], size=len(real))
        is_gap = domain.missing & (np.array(made[name]) == sizes[name] - 1)
        columns[name] = domain.decode(np.where(is_gap, domain.size, np.minimum(fine, domain.size - 1)), rng)
    return pd.DataFrame(columns)


def release(peer, method, real, bounds, epsilon):
    if method in ("AIM", "MST"):
        return by_peer(peer, method, real, bounds, epsilon)
    if method == "real":
        return real
    return synthesize(real, LABEL, bounds, Curator(epsilon, 1, DELTA * ("delta" in method)), balanced=False)


def scores(table, bounds, rows, real, test):
    """AUC on the test set; total variation of columns and pairs, in fifths; and numbers outside the central 99.8%."""
    split, rows = split_table(table, LABEL, list(real.columns.drop(LABEL)), None, 0), read_table(rows).frame
    rare = split.classes[1]
    has_both = rows[LABEL].nunique() > 1
    auc = (
        roc_auc_score(test[LABEL].astype(str) == rare, class_probabilities(split, rows, test)[rare])
        if has_both
        else 0.5
    )
    fidelity = Fidelity(real, rows, bounds.columns)
    distances = (np.mean([fidelity.distance(*names) for names in combinations(real, size)]) for size in (1, 2))
    numbers = [name for name in real if real[name].dtype.kind != "O" and name != LABEL]
    return auc, *distances, np.mean([implausible_share(rows[name], table.frame[name]) for name in numbers] or [0])


def main(peer, words):
    def chosen(options):
        return [one for one in options if str(one) in words] or options

    print("| Table | Epsilon | Method | AUC | Columns | Pairs | Implausible | Seconds |\n" + "|---" * 8 + "|")
    known = {name: rest for name, *rest in tables()}
    for name in chosen(known):
        frame, size = known[name]
        table = read_table(frame)
        # These sets are public already, so the drafted bounds may stand.
        bounds = read_bounds(tomllib.loads(draft_bounds(table, LABEL, None)) | {"confirmed": True}, table, LABEL, None)
        for epsilon, method in product(chosen(EPSILONS), chosen(METHODS)):
            results = []
            for seed in SEEDS:
                rows = table.frame.sample(frac=1, random_state=seed)
                seconds, made = timed(lambda: release(peer, method, rows[:size], bounds, epsilon))  # noqa: B023
                results.append([*scores(table, bounds, made, rows[:size], rows[size:]), seconds])
                print(name, epsilon, method, np.round(results[-1], 3), file=sys.stderr)
            aucs, (auc, columns, pairs, outside, seconds) = np.array(results)[:, 0], np.mean(results, axis=0)
            cells = f"{auc:.3f} ({aucs.min():.2f} to {aucs.max():.2f}) | {columns:.3f} | {pairs:.3f} | {outside:.1%}"
            print(f"| {name} | {epsilon} | {method} | {cells} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    with peer_process(sys.argv[1], "private_tables_peer.py") as dpmm:
        main(dpmm, sys.argv[2:])
