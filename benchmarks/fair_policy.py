"""The time of fair-policy against the number of states, beside the tabular method of "Policy Aggregation".

Usage: python benchmarks/fair_policy.py
"""

import tempfile
import time
from pathlib import Path

import truing
from truing.testing import warehouses
from truing.testing.occupancy import Occupancy

SITES = range(3, 7)
RANDOM_POLICIES = 30
PUBLISHED_POLICIES = 500_000


def cpu_time(action, *arguments, **options):
    start = time.process_time()
    result = action(*arguments, **options)
    return time.process_time() - start, result


def main(folder):
    truing.repair("fair-policy", warehouses(2), out=folder / "warm-up", quiet=True)
    print("| States | fair-policy | Calls | Tabular: one LP | One random policy | 500,000 of them, extrapolated |")
    print("|---|---|---|---|---|---|")
    for sites in SITES:
        process = warehouses(sites)
        ours, report = cpu_time(truing.repair, "fair-policy", process, out=folder / str(sites), quiet=True)
        program = Occupancy(process)
        sampling, samples = cpu_time(program.random_returns, RANDOM_POLICIES, 0)
        solving, _ = cpu_time(program.max_quantile, samples.mean(axis=0, keepdims=True))  # One target, so one program.
        each = sampling / RANDOM_POLICIES
        print(
            f"| {3**sites:,} | {ours:.1f} s | {report.artefact.details['learner_calls']} | {solving:.3f} s | "
            f"{each * 1000:.2f} ms | {each * PUBLISHED_POLICIES:,.0f} s |",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
