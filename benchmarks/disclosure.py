"""`disclosure` beside Anonymeter, or its growth: `python benchmarks/disclosure.py [PEER_PYTHON]`.

Times are CPU seconds. Set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1, so that idle threads add none.
"""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
from common import peer_process

import truing
from truing.core import stats
from truing.core.runs import RunFolder

RELEASES = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "experiments/releases.py")))
KNOWN = ["age", "edu", "sex", "race", "income", "meanbp", "hrt", "temp"]
PATIENTS, ATTACKS, SEED = 1500, 1500, 100
SIZES, NUMBERS, CATEGORIES = (100_000, 1_000_000), 24, 6


def our_risks(release, real, holdout, secrets, folder):
    start = time.process_time()
    options = {"real": real, "holdout": holdout, "known": KNOWN, "limit": ATTACKS}
    metrics = truing.check("disclosure", release, out=folder, quiet=True, **options).findings[0].metrics
    seconds = time.process_time() - start
    stored = next((folder / "evidence").glob("*.disclosure.jsonl")).read_text().splitlines()
    [inference] = next(row for row in map(json.loads, stored) if row["id"] == "inference")["sets"]
    hits = zip(secrets, inference["attack"]["by_secret"], inference["control"]["by_secret"], strict=True)
    risks = {name: stats.excess_risk(*(stats.share(one, ATTACKS) for one in pair)).value for name, *pair in hits}
    return seconds, {
        "singling out": metrics["singling_out"].value,
        "linkability": metrics["linkability_risk"].value,
    } | risks


def beside_the_peer(peer, folder):
    """Without gaps, which Anonymeter's distance does not take. Its time leaves out its imports and compilation."""
    real, holdout, others = RELEASES.split(RELEASES.imputed(RELEASES.support2()), PATIENTS, SEED)
    secrets = [name for name in real if name not in KNOWN]
    releases = {
        "Warm-up": others[-PATIENTS:],
        "The real table": real,
        "Half of it real": pd.concat([real[::2], others[: PATIENTS // 2]], ignore_index=True),
        "Noise of 10%": RELEASES.with_noise(real, 0.1, SEED),
        "CART, leaves of 2": RELEASES.cart(real, 2, SEED),
        "Other patients": others[:PATIENTS],
    }
    print(
        "| Release | Singling out | Linkability | Inference: within | Anonymeter | truing | Ratio |\n"
        + "|---" * 7
        + "|"
    )
    for name, release in releases.items():
        for part, table in {"ori": real, "syn": release, "control": holdout}.items():
            table.astype(dict.fromkeys(table.select_dtypes("number"), float)).to_parquet(folder / f"{part}.parquet")
        their_time, theirs = peer(folder=str(folder), known=KNOWN, secrets=secrets, attacks=ATTACKS)
        our_time, ours = our_risks(release, real, holdout, secrets, folder / name)
        both = [
            f"{ours[one]:.3f} ({theirs[one][1]:.3f} to {theirs[one][2]:.3f})" for one in ("singling out", "linkability")
        ]
        within = sum(theirs[one][1] - 1e-9 <= ours[one] <= theirs[one][2] + 1e-9 for one in secrets)
        times = f"{their_time:.1f} s | {our_time:.1f} s | {our_time / their_time:.2f}"
        if name != "Warm-up":
            print(f"| {name} | {' | '.join(both)} | {within} of {len(secrets)} | {times} |", flush=True)


def growth(folder):
    """One released row in a thousand is a real one with slight noise."""
    rng = np.random.default_rng(SEED)

    def table(size):
        numbers = pd.DataFrame(rng.normal(size=(size, NUMBERS)).round(3)).add_prefix("x")
        return numbers.assign(**{f"c{one}": rng.choice(list("abcdef"), size) for one in range(CATEGORIES)})

    print("| Rows | CPU | Peak memory | Copies found | Planted |\n" + "|---" * 5 + "|")
    for size in SIZES:
        (real := table(size)).to_parquet(folder / "real.parquet")
        copies = RELEASES.with_noise(real[: size // 1000], 0.001, SEED)
        pd.concat([table(size - len(copies)), copies]).to_parquet(folder / "release.parquet", index=False)
        command = [sys.executable, "-m", "truing", "audit", "release.parquet", "--real", "real.parquet", "--quiet"]
        process = subprocess.Popen([*command, "--out", str(size)], cwd=folder, stdout=subprocess.DEVNULL)
        usage = os.wait4(process.pid, 0)[2]
        found = RunFolder(folder / str(size)).report().finding("disclosure").metrics["near_copies"].value * size
        cost = f"{usage.ru_utime + usage.ru_stime:.0f} s | {usage.ru_maxrss / 2**20:.2f} GB"
        print(f"| {size:,} | {cost} | {found:,.0f} | {len(copies):,} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1:]:
            with peer_process(sys.argv[1], "disclosure_peer.py") as anonymeter:
                beside_the_peer(anonymeter, Path(scratch))
        else:
            growth(Path(scratch))
