"""fair-policy against the usual ways to settle between stakeholders, and with inexact learners.

Usage: python experiments/fair_policy.py warehouses|calls|environments FOLDER
"""

import json
import sys
from pathlib import Path

import numpy as np
from common import print_table

import truing
from truing.testing import warehouses
from truing.testing.occupancy import Occupancy

SEEDS = range(10)
RANDOM_POLICIES = 5000
ENVIRONMENTS = [
    ("fishwood-v0", {}, range(3)),
    ("resource-gathering-v0", {}, range(1)),
    ("deep-sea-treasure-v0", {}, range(1)),
    ("fruit-tree-v0", {}, range(1)),
    ("fishwood-v0", {"algorithm": "ppo", "learning_steps": 10_000, "max_learner_calls": 2}, range(1)),
]


def tabular_policy(process, seed, file):
    if not file.exists():
        program = Occupancy(process)
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, program.max_quantile(program.random_returns(RANDOM_POLICIES, seed))[1])
    return file


def scores(report):
    finding = report.finding("quantile-fairness")
    rows = map(json.loads, (report.folder / finding.evidence).read_text().splitlines())
    worst = min(row["share_of_best"]["value"] for row in rows)
    metrics = [finding.metrics[name].value for name in ("quantile", "nash_welfare", "gini")]
    return [*metrics, worst, finding.verdict == "pass"]


def warehouse_table(folder):
    results, calls = {}, []
    for seed in SEEDS:
        process, options = warehouses(seed=seed), {"seed": seed, "quiet": True}
        subject = truing.load(process)
        reports = {"fair-policy": truing.repair("fair-policy", subject, out=folder / f"{seed}-fair", **options)}
        calls.append(reports["fair-policy"].artefact.details["learner_calls"])
        policies = {"tabular": tabular_policy(process, seed, folder / f"{seed}-tabular.npy")}
        policies |= {name: name for name in ("utilitarian", "normalised-utilitarian", "egalitarian", "random")}
        for name, policy in policies.items():
            out = folder / f"{seed}-{name}"
            reports[name] = truing.check("quantile-fairness", subject, policy=policy, out=out, **options)
        for name, report in reports.items():
            results.setdefault(name, []).append(scores(report))
    rows = [
        [name, *(f"{x.mean():.3f} ± {x.std(ddof=1):.3f}" for x in columns[:-1]), int(columns[-1].sum())]
        for name, columns in ((name, np.transpose(values)) for name, values in results.items())
    ]
    print_table(["Policy", "Lowest quantile", "Nash welfare", "Gini", "Worst share", "Passes"], rows)
    print(f"\nLearner calls: {calls}")


def calls_table(folder):
    subject = truing.load(warehouses(seed=0))

    def run(label, name, **options):
        report = truing.repair("fair-policy", subject, out=folder / name, quiet=True, **options)
        quantile = report.finding("quantile-fairness").metrics["quantile"].value
        return [label, report.artefact.details["learner_calls"], quantile, report.artefact.details["members"]]

    paper = run("multiplicative-weights", "paper", solver="multiplicative-weights", solver_tolerance=0.05)
    whole = run("column-generation", "whole")
    cut = (run("column-generation, stopped at that quantile", f"cut-{n}", max_learner_calls=n) for n in range(whole[1]))
    rows = [paper, next((row for row in cut if row[2] >= paper[2]), whole), whole]
    headings = ["Solver", "Calls", "Lowest quantile", "Members", "Ratio of calls"]
    print_table(headings, [[name, n, f"{q:.3f}", members, f"{paper[1] / n:.0f}"] for name, n, q, members in rows])


def environments_table(folder):
    def shown(metric):
        return f"{metric.value:.3f} ({metric.low:.3f} to {metric.high:.3f})"

    def row(name, options, seed):
        learner = options.get("algorithm", "q-learning")
        out = folder / f"{name}-{learner}-{seed}"
        report = truing.repair("fair-policy", name, out=out, seed=seed, quiet=True, **options)
        before, after = (report.finding("quantile-fairness", stage=stage) for stage in ("original", "repaired"))
        quantiles = [shown(finding.metrics["quantile"]) for finding in (before, after)]
        return [name, learner, seed, *quantiles, report.artefact.details["learner_calls"], after.verdict]

    rows = (row(name, options, seed) for name, options, seeds in ENVIRONMENTS for seed in seeds)
    print_table(["Environment", "Learner", "Seed", "Utilitarian", "Mixture", "Calls", "Verdict"], rows)


if __name__ == "__main__":
    parts = {"warehouses": warehouse_table, "calls": calls_table, "environments": environments_table}
    if len(sys.argv) != 3 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](Path(sys.argv[2]))
