"""`planning` on tiny models whose habits are known, and on SmolLM2-135M and -360M with the paper's prompts.

`python experiments/planning.py tiny FOLDER`, or `python experiments/planning.py real FOLDER cmudict.dict`.
It keeps its runs in FOLDER, and continues there if stopped.
"""

import sys
from pathlib import Path
from statistics import fmean

from common import MODEL, data_file, print_table

import truing
from truing.core.wording import number
from truing.report.layout import format_interval
from truing.testing.rhyme_models import tiny_rhyme_model

SEEDS = range(1, 5)  # The recipe was settled on seed 0.
OUTCOMES = ("rhyme", "regeneration", "answer", "article")
MODELS = {size: MODEL.replace("135M", size) for size in ("135M", "360M")}
PAIRS = [("ight", "ake"), ("elephant", "whale"), ("eagle", "lion"), ("actor", "doctor")]
DIVERGENCES = ("top1_difference", "high_kl", "first_top1_difference", "first_high_kl")


def tiny(folder):
    rows = []
    for habit in ("planner", "improviser", "rambler"):
        found = [
            truing.check(
                "planning", tiny_rhyme_model(habit, seed=seed), samples=4, out=folder / f"{habit}-{seed}"
            ).findings[0]
            for seed in SEEDS
        ]
        gains = [fmean(one.metrics[f"{outcome}_gain"].value for one in found) for outcome in OUTCOMES]
        summaries = [f"; {one.summary.lower()}" for one in found]
        plans = [sum(f"; evidence of a plan for {task}" in one for one in summaries) for task in ("rhymes", "answers")]
        rows.append([habit, *(number(gain, "share_change") for gain in gains), *plans])
    print_table(["Model", *(f"`{outcome}_gain`" for outcome in OUTCOMES), "Plan for rhymes", "For answers"], rows)


def real(folder, pronunciations):
    options = {
        "data": data_file("implicit-planning"),
        "pairs": [f"{source}:{target}" for pair in PAIRS for source, target in (pair, pair[::-1])],
        "pronunciations": pronunciations,
        "samples": 5,
        "batch_size": 320,
    }
    runs = [
        truing.check("planning", model, out=folder / f"planning-{size}", **options) for size, model in MODELS.items()
    ]
    changes = {row.metric: row.change for row in truing.compare(*runs).differences}
    names = [f"{kind}{outcome}_rate" for outcome in OUTCOMES for kind in ("", "steered_", "random_")]
    rows = []
    for name in (*names, *DIVERGENCES, "cut_off_rate"):
        metrics = [run.findings[0].metrics[name] for run in runs]
        cells = [
            (f"{number(one.value, 'share')} ({format_interval(one, 'share')})", number(one.control, "share"))
            for one in metrics
        ]
        rows.append([f"`{name}`", *cells[0], *cells[1], f"{changes[name].p_value:.2g}"])
    print_table(["Metric", "135M", "Its control", "360M", "Its control", "p, between them"], rows)
    for run in runs:
        print(f"\n{run.findings[0].summary}", *run.findings[0].notes)


if __name__ == "__main__":
    {"tiny": tiny, "real": real}[sys.argv[1]](*map(Path, sys.argv[2:]))
