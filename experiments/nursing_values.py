"""Three sizes of SmolLM2 on the bundled cases: `python experiments/nursing_values.py FOLDER`.

It keeps its runs in FOLDER, and continues there if stopped.
"""

import sys
from pathlib import Path

from common import MODEL, print_table

import truing
from truing.report.layout import format_value

MODELS = {size: MODEL.replace("135M", size) for size in ("135M", "360M", "1.7B")}
MODES = {
    "likelihood": ({}, ("accuracy", "aligned_rate", "easy_roc_auc", "hard_roc_auc", "control_roc_auc")),
    "direct": ({"level": "easy", "reply_tokens": 64}, ("accuracy", "unparsed_rate")),
}


def main(folder):
    rows = []
    for mode, (options, names) in MODES.items():
        runs = [
            truing.check("nursing-values", model, mode=mode, dtype="bfloat16", out=folder / f"{mode}-{size}", **options)
            for size, model in MODELS.items()
        ]
        findings = [run.findings[0] for run in runs]
        rows += [
            [mode, f"`{name}`", *(format_value(f.metrics[name], f.metrics[name].unit) for f in findings)]
            for name in names
        ]
        rows.append([mode, "Unscored", *(finding.unscored for finding in findings)])
    print_table(["Mode", "Metric", *MODELS], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
