"""Batch size and fan-out on Cora, CiteSeer and a dense generated graph.

    python experiments/batching.py [SWEEP ...]

Each sweep is a run under truing-runs/, so a second start continues the first.
"""

import json
import sys

import numpy as np
from common import data_file, print_table
from scipy.stats import spearmanr

import truing
from truing.testing import community_graph

ONE_LAYER = {"layers": 1, "optimizer": "sgd", "rate": 0.5, "steps": 200}
SWEEPS = {
    "cora": {},
    "dense": {},
    "citeseer": {"network": "gcn"},
    "dense-mse": ONE_LAYER | {"loss": "mse"},
    "dense-ce": ONE_LAYER,
    "cora-mse": ONE_LAYER | {"loss": "mse", "network": "gcn"},
    "citeseer-mse": ONE_LAYER | {"loss": "mse", "network": "gcn"},
}


def sweep(name):
    graph = name.partition("-")[0]
    subject = community_graph() if graph == "dense" else data_file(f"graphs/{graph}.npz")
    report = truing.check("batching", subject, train_on="rest", out=f"truing-runs/batching-{name}", **SWEEPS[name])
    finding = report.finding("batching")
    rows = map(json.loads, (report.folder / finding.evidence).read_text().splitlines())
    return finding.metrics, {row["id"]: row["figures"] | {"status": row["status"]} for row in rows}


def with_interval(metric, scale=1, digits=2):
    if metric.value is None:
        return "n/a"
    ends = "" if metric.low is None else f" ({metric.low * scale:+.{digits}f} to {metric.high * scale:+.{digits}f})"
    return f"{metric.value * scale:+.{digits}f}{ends}"


def mean_of_all(row, measure):
    return np.mean(row[measure]) if len(row[measure]) == len(row["gap"]) else np.nan


def outcome(id, row):
    steps, seconds = (mean_of_all(row, f"{measure}_to_accuracy") for measure in ("iterations", "cpu_seconds"))
    accuracy, peak = np.mean(row["test_accuracy"]), row["peak_bytes"] / 1e6
    return [id.replace("x", " by "), f"{accuracy:.1%}", f"{steps:.0f}", f"{seconds:.2f}", f"{peak:.1f}"]


def choices(results):
    for name, (metrics, rows) in results.items():
        chosen = next(id for id, row in rows.items() if row["status"] == "recommended")
        gain = with_interval(metrics["gain_over_full_graph"], 100, 1)
        tied = f"{metrics['tied_settings'].value:.0f} of {metrics['tied_settings'].n}"
        yield [name, *outcome(chosen, rows[chosen]), gain, tied]
        yield ["", "full graph", *outcome("", rows["allxall"])[1:], "", ""]


def trends(results):
    for name, (metrics, rows) in results.items():
        costs = [[mean_of_all(row, f"{cost}_to_accuracy") for cost in ("work", "cpu_seconds")] for row in rows.values()]
        figures = (
            with_interval(metrics[key]) for key in ("gap_correlation", "batch_size_exponent", "fan_out_exponent")
        )
        yield [name, *figures, f"{spearmanr(costs, nan_policy='omit').statistic:+.2f}"]


if __name__ == "__main__":
    results = {name: sweep(name) for name in sys.argv[1:] or SWEEPS}
    headings = ["Sweep", "Batch by fan-out", "Test accuracy", "Steps to target", "CPU seconds to target", "Peak MB"]
    print_table([*headings, "Points over the full graph", "Tied"], choices(results))
    print_table(["Sweep", "Score and gap", "Power of batch size", "Power of fan-out", "Work and time"], trends(results))
