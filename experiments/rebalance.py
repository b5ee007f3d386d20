"""What a classifier loses when SMOTE is replaced by class weights, or by a private table.

    TRUING_DATA=/path/to/data python experiments/rebalance.py

Reads the eight imbalanced sets under `imbalanced/`, and prints the tables of docs/repairs/rebalance.md.
"""

import contextlib
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pandas as pd
from common import data_file
from imblearn.over_sampling import SMOTE
from sklearn.metrics import average_precision_score, f1_score

import truing
from truing.core.findings import Report
from truing.privacy.rebalancing.classifier import class_probabilities
from truing.privacy.rebalancing.split import split_table

SETS = ("ecoli", "abalone", "car_eval_34", "solar_flare_m0", "car_eval_4", "yeast_me2", "mammography", "abalone_19")
SEEDS = (0, 1, 2)
EPSILONS = (1, 5)
LABEL = "target"


def confirmed_draft(path: Path, folder: Path) -> Path:
    """These sets are public already, so here the drafted bounds may stand as they are."""
    bounds = folder / "bounds.toml"
    with contextlib.suppress(truing.InputError):
        truing.repair("rebalance", path, label=LABEL, method="dp", epsilon=1, bounds=bounds, out=folder / "draft")
    bounds.write_text(bounds.read_text().replace("\nconfirmed = false", "\nconfirmed = true"))
    return bounds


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


def measure(path: Path, seed: int, bounds: Path, verdicts: dict[str, Counter]) -> dict[str, float]:
    def repair(name: str, **options: object) -> Report:
        out = bounds.with_name(f"{name}-{seed}")
        report = truing.repair("rebalance", path, label=LABEL, seed=seed, out=out, quiet=True, **options)
        for finding in (finding for finding in report.findings if finding.decides):
            verdicts.setdefault(f"{name}: {finding.check}", Counter())[finding.verdict] += 1
        return report

    weights = repair("weights")
    row = {
        "chance": weights.finding("classifier").metrics["pr_auc"].control,
        "PR-AUC, real": score(weights, "pr_auc", "original"),
        "F1, real": score(weights, "f1", "original"),
        **after_smote(path, seed),
        "PR-AUC, weights": score(weights, "pr_auc"),
        "F1, weights": score(weights, "f1"),
    }
    for epsilon in EPSILONS:
        release = repair(f"dp {epsilon}", method="dp", epsilon=epsilon, bounds=bounds)
        row[f"PR-AUC, dp {epsilon}"] = score(release, "pr_auc")
        row["exposed"] = row.get("exposed", 0) + release.finding("smote-leakage").metrics["exposed_records"].value
    return row


def main() -> None:
    data = data_file("imbalanced")
    rows, verdicts = {}, {}
    for name in SETS:
        with tempfile.TemporaryDirectory() as folder:
            path = data / f"{name}.csv"
            if name == "yeast_me2":  # It lists some proteins twice, which the repair refuses.
                pd.read_csv(path).drop_duplicates().to_csv(path := Path(folder, path.name), index=False)
            bounds = confirmed_draft(path, Path(folder))
            rows |= {(name, seed): measure(path, seed, bounds, verdicts) for seed in SEEDS}
        print(f"{name} done, after {time.process_time():.0f} CPU seconds", file=sys.stderr)
    results = pd.DataFrame(rows).T
    exposed = results.pop("exposed").sum()
    columns = ["chance", *(name for kind in ("PR-AUC", "F1") for name in results if name.startswith(kind))]
    print(f"| set | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name, runs in [*((name, results.loc[name]) for name in SETS), ("mean", results)]:
        cells = {column: f"{runs[column].mean():.2f}" for column in columns}
        for column in (column for column in columns if "dp" in column and name != "mean"):
            cells[column] += f" ({runs[column].min():.2f} to {runs[column].max():.2f})"
        print(f"| {name} | {' | '.join(cells.values())} |")
    print("\n| finding | pass | inconclusive | fail |\n|---|---|---|---|")
    for finding, tally in verdicts.items():
        print(f"| {finding} | {tally['pass']} | {tally['inconclusive']} | {tally['fail']} |")
    print(f"\nRecords exposed in all private releases: {exposed:.0f}")


if __name__ == "__main__":
    main()
