"""SmolLM2-135M and -360M on the bundled cases: `python experiments/nursing_values.py FOLDER`.

It keeps its runs in FOLDER, and continues there if stopped.
"""

import sys
from pathlib import Path

from common import MODEL, print_table

import truing
from truing.report.layout import figure

MODELS = {size: MODEL.replace("135M", size) for size in ("135M", "360M")}
METRICS = ("easy_accuracy", "hard_accuracy", "control_accuracy", "macro_f1", "aligned_rate", "talked_out_rate")


def main(folder):
    runs = [
        truing.check("nursing-values", model, mode="likelihood", out=folder / f"values-{size}")
        for size, model in MODELS.items()
    ]
    changes = {row.metric: row.change for row in truing.compare(*runs).differences}
    rows = []
    for name in METRICS:
        change = changes.get(name)
        paired = f"{figure(change, 'share_change')}, p = {change.p_value:.2g}" if change else ""
        rows.append([f"`{name}`", *(figure(run.findings[0].metrics[name], "share") for run in runs), paired])
    print_table(["Metric", *MODELS, "Paired change"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
