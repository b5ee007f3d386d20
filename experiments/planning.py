"""`planning` on tiny models whose habits are known, and on SmolLM2-1.7B with the paper's prompts.

`python experiments/planning.py tiny FOLDER`, or `python experiments/planning.py real FOLDER cmudict.dict`.
It keeps its runs in FOLDER, and continues there if stopped.
"""

import sys
from pathlib import Path
from statistics import fmean

from common import MODEL, data_file, print_table

import truing
from truing.core.wording import number
from truing.report.layout import format_value
from truing.testing.rhyme_models import tiny_rhyme_model

SEEDS = range(1, 5)  # The recipe was settled on seed 0.
OUTCOMES = ("rhyme", "regeneration", "answer", "article")
LARGE = MODEL.replace("135M", "1.7B")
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
        "strength": (1.5, 3),
        "search_prompts": 4,
        "dtype": "bfloat16",
        "batch_size": 120,
    }
    (finding,) = truing.check("planning", LARGE, out=folder / "planning", **options).findings
    names = [f"{kind}{outcome}_rate" for outcome in OUTCOMES for kind in ("", "steered_")]
    metrics = {name: finding.metrics[name] for name in (*names, "article_log_odds_gain", *DIVERGENCES, "cut_off_rate")}
    rows = ([f"`{name}`", format_value(one, one.unit), number(one.control, one.unit)] for name, one in metrics.items())
    print_table(["Metric", "Value", "Control"], rows)
    print(f"\n{finding.summary}", *finding.notes)


if __name__ == "__main__":
    {"tiny": tiny, "real": real}[sys.argv[1]](*map(Path, sys.argv[2:]))
