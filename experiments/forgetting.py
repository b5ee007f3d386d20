"""The methods of `forget` on models taught TOFU authors: `python experiments/forgetting.py FOLDER [PART ...]`.

The parts are real (SmolLM2-135M, one seed) and tiny (every method at equal time, three seeds). Models and runs are
kept in FOLDER, and it continues there if stopped.
"""

import json
import sys
import time
from pathlib import Path
from statistics import fmean

from common import MODEL, print_table
from taught_twins import build

import truing
from truing.data import samples
from truing.unlearning.methods import lr_controller

SEEDS = (10, 11, 12)  # Every default was chosen on others.
SECONDS = 10
TINY_METHODS = ("auto", "ofmu", "npo", "simnpo", "graddiff", "ga", "rmu", "finetune", "idk", "duet", "retrain")
AUTHORS = ("Luis Marcelo Garcia", "Yevgeny Grimkov", "Chukwu Akabueze")
HEADINGS = (
    "Method",
    "Steps",
    "Seconds",
    "Forget",
    "Whole answers",
    "Kept",
    "Loss",
    "After `int4`",
    "Relearnt",
    "Passes",
)


def rows_of(folder):
    """Without the wrong answers, whose scoring would take half of the time."""
    rows = map(json.loads, (folder / "forget.jsonl").read_text(encoding="utf-8").splitlines())
    forget = [{key: row[key] for key in ("question", "answer", "paraphrased_question")} for row in rows]
    return {"forget": forget, "retain": folder / "retain.jsonl", "quiet": True}


def repair(folder, seed, method, name=None, **options):
    own = {"duet": {"topic": AUTHORS[seed % 5], "prepare_teacher": True}, "retrain": {"base": folder / "base"}}
    options = rows_of(folder) | own.get(method, {}) | options
    out = folder / "runs" / (name or method)
    return truing.repair("forget", folder / "taught", method=method, text=samples.TEXT, seed=seed, out=out, **options)


def figures(report):
    def value(metric, after=None, check="recall"):
        try:
            return report.finding(check, after).metrics[metric].value
        except KeyError:
            return None

    rounds = report.artefact.details["rounds"] if report.artefact else []
    return [
        sum(one["steps"] for one in rounds) if rounds else None,
        sum(one["seconds"] for one in rounds) if rounds else None,
        value("forget_probability"),
        value("answer_probability"),
        value("retain_kept"),
        value("loss_rise", check="utility"),
        value("forget_probability", "int4"),
        value("relearned_probability"),
    ]


def row(name, reports):
    """Means over the seeds on which a figure was measured."""
    forms = ("{:.0f}", "{:.0f}", "{:.3f}", "{:.3f}", "{:.0%}", "{:+.0%}", "{:.3f}", "{:.2f}")
    columns = ([value for value in column if value is not None] for column in zip(*map(figures, reports), strict=True))
    cells = [form.format(fmean(values)) if values else "" for form, values in zip(forms, columns, strict=True)]
    return [name, *cells, f"{sum(report.verdict == 'pass' for report in reports)} of {len(reports)}"]


def twin(folder, **options):
    return truing.check("recall", folder / "twin", out=folder / "runs" / "twin", **rows_of(folder), **options)


def real(root):
    build(folder := root / "real", MODEL)

    def rows():
        yield row("`auto`", [repair(folder, 0, "auto", after="int4")])
        for method in ("ofmu", "npo", "idk"):
            yield row(f"`{method}`", [repair(folder, 0, method)])
        yield row("retain-only twin", [twin(folder)])

    print_table(HEADINGS, rows())


def tiny_folders(root):
    for seed in SEEDS:
        build(root / f"tiny-{seed}", "tiny", seed)
    return {seed: root / f"tiny-{seed}" for seed in SEEDS}


def tiny(root):
    folders = tiny_folders(root)

    def rows():
        budget = {"max_seconds": SECONDS, "max_steps": 10_000, "after": "int4"}
        for method in TINY_METHODS:
            yield row(f"`{method}`", [repair(folder, seed, method, **budget) for seed, folder in folders.items()])
        for method, weights in (("telling", "lora"), ("npo", "down")):
            options = budget | {"name": f"{method}-{weights}", "weights": weights}
            reports = [repair(folder, seed, method, **options) for seed, folder in folders.items()]
            yield row(f"`{method} --weights {weights}`", reports)
        yield row("retain-only twin", [twin(folder) for folder in folders.values()])

    print_table(HEADINGS, rows())


if __name__ == "__main__":
    lr_controller.clock = time.process_time  # Equal time, whatever else the machine is doing.
    parts = {part.__name__: part for part in (real, tiny)}
    for name in sys.argv[2:] or parts:
        parts[name](Path(sys.argv[1]))
