"""The attacks beside a transcription of the published ones, and their growth: `python benchmarks/smote_leakage.py`.

Times are CPU seconds. Set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1, so that idle threads add none.
"""

import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import data_file
from imblearn.over_sampling import SMOTE

from truing.core.runs import RunFolder
from truing.privacy.leakage.attacks import run_attack
from truing.privacy.leakage.point_cloud import search_lines

REFERENCE = runpy.run_path(str(Path(__file__).parents[1] / "tests/privacy/reference_attacks.py"))
SETS = ("ecoli", "car_eval_34", "yeast_me2", "abalone")
SIZES = (10_000, 30_000, 100_000)
COLUMNS, IMBALANCE = 30, 20
SEED = 100
REPEATS = 3


def cpu_seconds(action, *arguments):
    start = time.process_time()
    result = action(*arguments)
    return time.process_time() - start, result


def attack(rows):
    """All that the check does to a class. Unlike the reference, it is not told the kind of release or the ratio."""
    cloud, _ = search_lines(rows, np.random.default_rng(0))
    return run_attack(cloud.points, cloud.space, cloud.repeated)


def speed():
    print("| Set | Attack | Rows | Transcription | truing | Ratio | Found by each | Real |\n" + "|---" * 8 + "|")
    totals = np.zeros(2)
    for name in SETS:
        real = pd.read_csv(data_file(f"imbalanced/{name}.csv"))
        labels = real.pop("target").to_numpy()
        rows, classes = SMOTE(random_state=SEED).fit_resample(REFERENCE["scaled"](real.to_numpy()), labels)
        for title, release in (("distin_smote", rows[classes == 1]), ("recon_smote", rows[len(real) :])):
            theirs, expected = cpu_seconds(REFERENCE[title], release, len(release) / labels.sum())
            ours, found = min((cpu_seconds(attack, release) for _ in range(REPEATS)), key=lambda run: run[0])
            totals += theirs, ours
            times = f"{theirs:.2f} s | {ours:.2f} s | {theirs / ours:.0f}"
            print(f"| {name} | {title} | {len(release):,} | {times} | {len(expected)}, {len(found)} | {labels.sum()} |")
    print(f"| all | | | {totals[0]:.1f} s | {totals[1]:.2f} s | {totals[0] / totals[1]:.0f} | | |")


def growth(folder):
    print("\n| Rows | Release | CPU | Peak memory | Found | Real |\n" + "|---" * 6 + "|")
    for size in SIZES:
        rare = size // 2 // IMBALANCE
        labels = np.arange(size // 2 + rare) < rare
        real = np.random.default_rng(SEED).normal(size=(len(labels), COLUMNS))
        rows, classes = SMOTE(random_state=SEED).fit_resample(real, labels.astype(int))
        table = pd.DataFrame(rows).add_prefix("x").assign(target=classes)
        for kind, release in (("mixed", table), ("new rows only", table.iloc[rare:])):
            path, out = folder / "release.csv", folder / f"{size}-{kind}"
            release.sample(frac=1, random_state=SEED).to_csv(path, index=False)
            command = [sys.executable, "-m", "truing", "audit", path, "--label", "target", "--out", out, "--quiet"]
            usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)[2]
            found = RunFolder(out).report().findings[0].metrics["exposed_records"].value
            cost = f"{usage.ru_utime + usage.ru_stime:.1f} s | {usage.ru_maxrss / 2**20:.2f} GB"
            print(f"| {len(release):,} | {kind} | {cost} | {found:,.0f} | {rare:,} |", flush=True)


def main():
    speed()
    with tempfile.TemporaryDirectory() as folder:
        growth(Path(folder))


if __name__ == "__main__":
    main()
