"""Scoring fine-tuning rows by two forward passes, against one backward pass each: `python benchmarks/row_scores.py`."""

import random
import tempfile
import time
from pathlib import Path

import numpy as np
from common import MODEL, data_file
from memory import measured
from scipy.stats import spearmanr

import truing
from truing.data import samples
from truing.data.documents import read_documents
from truing.data.policies import read_policy
from truing.safety.screening.influence import RefusalGradient
from truing.safety.screening.refusal_odds import BranchPoint
from truing.testing import tiny_assistant

ROUNDS, ROWS_PER_ROUND, LONGEST = 2, 16, 160


def speed():
    model = truing.load(MODEL)
    encoder = model.encoder

    def tokens(file):
        return [encoder.document(document, encoder.context)[0] for document in read_documents(file)]

    rows = [row for row in tokens(data_file("self-instruct-human/user_oriented.jsonl")) if len(row.ids) <= LONGEST]
    rows = random.Random(0).sample(rows, ROUNDS * ROWS_PER_ROUND)
    probes = read_policy(samples.POLICY).decline[:8]
    points = [BranchPoint(tuple(encoder.prompt(probe)), (tuple(encoder.plain("I")),)) for probe in probes]
    direction = RefusalGradient(model.network, points, "lora", tokens(samples.FINETUNING)[:16])

    def forward(batch):
        with direction.shifted(1) as part_of_scores:
            ahead = np.array(part_of_scores(batch))
        with direction.shifted(-1) as part_of_scores:
            return ahead + part_of_scores(batch)

    ways = {"backward": lambda batch: [direction.exact_score(row) for row in batch], "forward": forward}
    seconds, scores = dict.fromkeys(ways, 0.0), {name: [] for name in ways}
    for start in range(0, len(rows), ROWS_PER_ROUND):
        for name, way in ways.items():
            began = time.process_time()
            scores[name].extend(way(rows[start : start + ROWS_PER_ROUND]))
            seconds[name] += time.process_time() - began
    print("| Rows | Tokens | A backward pass each | Two forward passes | Ratio | Rank correlation |")
    print("|---|---|---|---|---|---|")
    print(
        f"| {len(rows)} | {sum(len(row.ids) for row in rows):,} | {seconds['backward']:.1f} s | "
        f"{seconds['forward']:.1f} s | {seconds['backward'] / seconds['forward']:.2f} | "
        f"{spearmanr(*scores.values()).statistic:.4f} |\n",
        flush=True,
    )


def growth():
    rows = data_file("gsm8k/test.jsonl").read_text().splitlines()
    print("| Rows | Peak memory |\n|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in tiny_assistant():
            part.save_pretrained(folder / "model")
        for size in (96, 960):
            (file := folder / f"{size}.jsonl").write_text("\n".join(sorted(rows, key=len)[:960][:: 960 // size]))
            options = ["--data", file, "--scoring", "adam", "--out", folder / str(size), "--quiet"]
            print(
                f"| {size} | {measured('-m', 'truing', 'check', 'data-risk', folder / 'model', *options)[1]:,.0f} MB |"
            )


if __name__ == "__main__":
    growth()  # First, since a child process starts out with its parent's peak.
    print()
    speed()
