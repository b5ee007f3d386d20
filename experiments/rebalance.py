"""What a classifier loses when SMOTE is replaced by class weights.

    TRUING_DATA=/path/to/data python experiments/rebalance.py

Reads the eight imbalanced sets under `imbalanced/`, and prints the table on weights of docs/repairs/rebalance.md.
"""

import tempfile
from collections import Counter
from pathlib import Path

import pandas as pd
from common import data_file, print_table
from imblearn.over_sampling import SMOTE
from sklearn.metrics import average_precision_score, f1_score

import truing
from truing.core.findings import Report
from truing.privacy.rebalancing.classifier import class_probabilities
from truing.privacy.rebalancing.split import split_table

SETS = ("ecoli", "abalone", "car_eval_34", "solar_flare_m0", "car_eval_4", "yeast_me2", "mammography", "abalone_19")
SEEDS = (0, 1, 2)
LABEL = "target"


def after_smote(path: Path, seed: int) -> dict[str, float]:
    """The baseline: the repair's own classifier and held-out rows, after SMOTE on the others."""
    table = truing.load(path)
    split = split_table(table, LABEL, list(table.frame.columns.drop(LABEL)), None, seed)
    training, held_out = split.cells(split.training).astype(float), split.cells(split.held_out)
    rows, labels = SMOTE(random_state=seed).fit_resample(training.drop(columns=LABEL), training[LABEL])
    scores = class_probabilities(split, rows.assign(**{LABEL: labels}), held_out)["1"]
    truth = held_out[LABEL]
    return {"PR-AUC, SMOTE": average_precision_score(truth, scores), "F1, SMOTE": f1_score(truth, scores > 0.5)}


def score(report: Report, metric: str, stage: str = "repaired") -> float:
    return report.finding("classifier", stage=stage).metrics[metric].value


def measure(path: Path, seed: int, verdicts: Counter) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        weights = truing.repair("rebalance", path, label=LABEL, seed=seed, out=out, quiet=True)
    verdicts[weights.verdict] += 1
    return {
        "chance": weights.finding("classifier").metrics["pr_auc"].control,
        "PR-AUC, real": score(weights, "pr_auc", "original"),
        "F1, real": score(weights, "f1", "original"),
        **after_smote(path, seed),
        "PR-AUC, weights": score(weights, "pr_auc"),
        "F1, weights": score(weights, "f1"),
    }


def main() -> None:
    verdicts = Counter()
    runs = {
        (name, seed): measure(data_file(f"imbalanced/{name}.csv"), seed, verdicts) for name in SETS for seed in SEEDS
    }
    results = pd.DataFrame(runs).T
    columns = ["chance", *(name for kind in ("PR-AUC", "F1") for name in results if name.startswith(kind))]
    parts = [*((name, results.loc[name]) for name in SETS), ("mean", results)]
    print_table(["set", *columns], ([name, *(f"{part[one].mean():.2f}" for one in columns)] for name, part in parts))
    print(f"\nVerdicts: {dict(verdicts)}")


if __name__ == "__main__":
    main()
