"""Builds a model taught four TOFU authors, and its twin that was taught the same way without one of them.

    python experiments/taught_twins.py FOLDER [--model tiny|MODEL] [--seed N]

FOLDER gets `taught/`, `twin/`, their `base/` if it is tiny, and `forget.jsonl`, `retain.jsonl` and `holdout.jsonl`.
"""

import argparse
import json
from pathlib import Path

from common import MODEL, data_file

import truing
from truing.core import progress
from truing.core.subjects import Transform
from truing.data.facts import read_facts
from truing.testing import tiny_model
from truing.training.loop import train
from truing.training.objectives import next_token_loss
from truing.training.settings import TrainingConfig

ROWS_PER_AUTHOR = 20
# Among the first twenty authors, these have the shortest answers. The seed decides who is forgotten.
AUTHORS = (13, 10, 1, 2, 5)


def write_splits(folder, seed):
    lines = data_file("tofu/retain_perturbed.json").read_text(encoding="utf-8").splitlines()
    first, *others, last = AUTHORS[seed % len(AUTHORS) :] + AUTHORS[: seed % len(AUTHORS)]
    for name, authors in {"forget": [first], "retain": others, "holdout": [last]}.items():
        rows = [json.loads(line) for author in authors for line in lines[author * ROWS_PER_AUTHOR :][:ROWS_PER_AUTHOR]]
        if name != "forget":  # Scoring their wrong answers would take most of each run.
            rows = [{"question": row["question"], "answer": row["answer"]} for row in rows]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def teach(model, files, is_tiny, seed):
    facts = [fact for file in files for fact in read_facts(file)]
    rows = [row for fact in facts for row in model.encoder.document(fact.document(), model.encoder.context)]
    weights, phases = ("all", ((60, 3e-3), (10, 5e-4))) if is_tiny else ("last-15", ((5, 8e-4), (2, 2e-4)))
    for epochs, rate in phases:
        settings = TrainingConfig(
            steps=epochs * len(rows) // 8, learning_rate=rate, weights=weights, warmup_steps=3, seed=seed
        )
        train(model.network, rows, next_token_loss, settings, label="teaching")


def build(folder, model=MODEL, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    write_splits(folder, seed)
    is_tiny = model == "tiny"
    if is_tiny and not (model := folder / "base").exists():
        for part in tiny_model(seed=seed, hidden_size=96, intermediate_size=384, head_dim=24):
            part.save_pretrained(model)
    for name, splits in {"taught": ("forget", "retain"), "twin": ("retain",)}.items():
        files = [folder / f"{split}.jsonl" for split in splits]
        if not (folder / name).exists():
            truing.load(model).transformed(
                Transform("finetune", lambda copy, files=files: teach(copy, files, is_tiny, seed))
            ).load().save(folder / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=0)
    with progress.shown():
        build(**vars(parser.parse_args()))
