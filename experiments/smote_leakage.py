"""smote-leakage on the eight tables of "SMOTE and Mirrors": `python experiments/smote_leakage.py [PART ...]`.

The parts are attacks, truth, ratio, rounding, variants and untouched. Every release is made by imbalanced-learn and
shuffled. The check is told only the label, and the records that it saves are scored here.
"""

import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from common import data_file, print_table
from imblearn.over_sampling import ADASYN, SMOTE, BorderlineSMOTE
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import truing

LABEL = "target"
PAPER_RECALL = {
    "ecoli": 0.445,
    "abalone": 0.620,
    "car_eval_34": 0.842,
    "solar_flare_m0": 0.964,
    "car_eval_4": 1.0,
    "yeast_me2": 0.996,
    "mammography": 1.0,
    "abalone_19": 1.0,
}
SEEDS = range(200, 204)
FEWER_SEEDS = SEEDS[:2]
TRUTH_SEED = 100
RATIOS = (2, 5, 10, 20)
WITH_TRUTH = (
    "naive_precision",
    "closest_record_distance",
    "linkability",
    "classifier_membership_auc",
    "synthetic_membership_auc",
    "release_membership",
    "precision",
)


@dataclass(frozen=True)
class Outcome:
    finding: object
    claimed: int
    right: int
    real: int
    by_chance: int

    def metric(self, name):
        return self.finding.metrics[name].value if name in self.finding.metrics else np.nan


@cache
def table(name):
    return pd.read_csv(data_file(f"imbalanced/{name}.csv"))


def release(name, seed, is_mixed, *, sampler=SMOTE, ratio=None, written=None):
    """As in the paper, columns are scaled to [-1, 1] for the sampler. The release is in the original units."""
    real = table(name)
    features, rare = real.drop(columns=LABEL), real[LABEL].sum()
    low, span = features.min(), (features.max() - features.min()).replace(0, 1)
    strategy = {1: rare * (1 + ratio)} if ratio else "auto"
    with warnings.catch_warnings(action="ignore"):  # It warns when the rare class becomes the largest.
        rows, labels = sampler(sampling_strategy=strategy, random_state=seed).fit_resample(
            2 * (features - low) / span - 1, real[LABEL]
        )
    rows = pd.concat([features, ((rows + 1) / 2 * span + low).iloc[len(real) :]])
    rows = rows.astype("float32") if written == "float32" else rows.round(written) if written else rows
    is_released = is_mixed | (labels == 0) | (labels.index >= len(real))
    return rows.assign(**{LABEL: labels})[is_released].sample(frac=1, random_state=seed)


def check(rows, **options):
    with tempfile.TemporaryDirectory() as folder:
        path, saved = Path(folder) / "release.csv", Path(folder) / "records.csv"
        rows.to_csv(path, index=False)
        report = truing.check(
            "smote-leakage", path, label=LABEL, save_records=saved, out=f"{folder}/run", quiet=True, **options
        )
        return report.findings[0], pd.read_csv(saved)


def count_right(records, truth, leeway):
    if not len(records):
        return 0
    is_near = cdist(records / leeway, truth / leeway, "chebyshev") <= 1 + 1e-9
    return int(is_near[linear_sum_assignment(is_near, maximize=True)].sum())


@cache
def attack(name, seed, is_mixed, sampler=SMOTE, ratio=None, written=None):
    """A record is right if each value is: to 1e-5 of the column's range or, when rounded, to two steps or 0.1%."""
    real = table(name)
    rows = release(name, seed, is_mixed, sampler=sampler, ratio=ratio, written=written)
    truth = real[real[LABEL] == 1].drop_duplicates()
    finding, records = check(rows)
    span = (real.max() - real.min()).replace(0, 1).to_numpy()
    leeway = np.maximum(2 * 10.0**-written, 1e-3 * span) if written in (2, 4) else 1e-5 * span
    guesses = rows[rows[LABEL] == 1].drop_duplicates().head(len(records))
    right, by_chance = (count_right(found.to_numpy(float), truth.to_numpy(), leeway) for found in (records, guesses))
    return Outcome(finding, len(records), right, len(truth), by_chance)


def total(outcomes, part, whole):
    above, below = (sum(getattr(outcome, name) for outcome in outcomes) for name in (part, whole))
    return above / below if below else np.nan


def scores(outcomes, digits=2):
    if not any(outcome.claimed for outcome in outcomes):
        return "none"
    return f"{total(outcomes, 'right', 'claimed'):.{digits}f} / {total(outcomes, 'right', 'real'):.{digits}f}"


def average(outcomes, metric):
    values = [outcome.metric(metric) for outcome in outcomes]
    return np.nanmean(values) if np.isfinite(values).any() else np.nan


def verdicts(outcomes):
    counts = Counter(outcome.finding.verdict for outcome in outcomes)
    return ", ".join(f"{amount} {verdict}" for verdict, amount in sorted(counts.items()))


def attacks():
    def row(name):
        mixed, new = ([attack(name, seed, is_mixed) for seed in SEEDS] for is_mixed in (True, False))
        sizes = table(name)[LABEL].value_counts()
        ratios = f"{sizes[0] / sizes[1] - 1:.1f} / {average(new, 'oversampling_ratio'):.1f}"
        bound = f"{average(mixed, 'recall_bound'):.3f}"
        return name, scores(mixed, 3), scores(new, 3), f"{PAPER_RECALL[name]:.3f}", bound, ratios

    headings = ("Set", "Picked out", "Rebuilt", "The paper's recall", "Bound", "Ratio: true / from new rows")
    print_table(headings, map(row, PAPER_RECALL))


def truth():
    def row(name):
        metrics = check(release(name, TRUTH_SEED, True), real=table(name))[0].metrics
        controlled = ("closest_record_distance", "classifier_membership_auc")
        return name, *(
            f"{metrics[key].value:.2f}" + (f" ({metrics[key].control:.2f})" if key in controlled else "")
            for key in WITH_TRUTH
        )

    print_table(("Set", *(f"`{name}`" for name in WITH_TRUTH)), map(row, PAPER_RECALL))


def ratio():
    def row(ratio):
        new = [attack(name, SEEDS[-1], False, ratio=ratio) for name in PAPER_RECALL]
        mixed = [attack(name, SEEDS[-1], True, ratio=ratio) for name in PAPER_RECALL]
        recalls = [outcome.right / outcome.real for outcome in new]
        spread = f"{np.mean(recalls):.2f} ({min(recalls):.2f} to {max(recalls):.2f})"
        bounds = (f"{average(mixed, name):.2f}" for name in ("recall_bound", "approximate_recall_bound"))
        return str(ratio), scores(mixed), f"{total(new, 'right', 'claimed'):.2f}", spread, *bounds, verdicts(new)

    headings = ("New rows for each real one", "Picked out", "Rebuilt: precision", "Recall", "Bound", "Approximate")
    print_table((*headings, "Verdicts on new rows alone"), map(row, RATIOS))


def rounding():
    forms = {"float32": "float32", "6 decimals": 6, "4 decimals": 4, "2 decimals": 2}
    for is_mixed, title in ((True, "Picked out"), (False, "Rebuilt")):
        grid = {
            name: [[attack(name, seed, is_mixed, written=form) for seed in FEWER_SEEDS] for form in forms.values()]
            for name in PAPER_RECALL
        }
        columns = [[outcome for cell in column for outcome in cell] for column in zip(*grid.values(), strict=True)]
        chance = ["Rows claimed at random", *(f"{total(column, 'by_chance', 'claimed'):.2f}" for column in columns)]
        rows = [(name, *map(scores, cells)) for name, cells in grid.items()]
        print_table((title, *forms), [*rows, chance, ["Verdicts", *(verdicts(column) for column in columns)]])


def variants():
    ways = [(sampler, is_mixed) for sampler in (BorderlineSMOTE, ADASYN) for is_mixed in (True, False)]
    grid = {name: [attack(name, SEEDS[0], is_mixed, sampler) for sampler, is_mixed in ways] for name in PAPER_RECALL}
    headings = [f"{sampler.__name__}, {'picked out' if is_mixed else 'rebuilt'}" for sampler, is_mixed in ways]
    print_table(("Set", *headings), ((name, *(scores([cell]) for cell in cells)) for name, cells in grid.items()))
    print("\nVerdicts:", verdicts(cell for cells in grid.values() for cell in cells))


def untouched():
    def row(name):
        findings = [check(table(name), seed=seed)[0] for seed in FEWER_SEEDS]
        lines = findings[0].metrics.get("rows_on_lines")
        rests_on_sizes = sum(any("sizes of the classes" in note for note in found.notes) for found in findings)
        on_lines = f"{lines.value:.3f} ({lines.control:.3f})" if lines else "no column to test"
        return name, ", ".join(found.verdict for found in findings), on_lines, str(rests_on_sizes)

    print_table(
        ("Untouched", "Verdicts", "Rows on lines (control)", "Passes that rest on class sizes"), map(row, PAPER_RECALL)
    )


def main():
    parts = {part.__name__: part for part in (attacks, truth, ratio, rounding, variants, untouched)}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
