"""Priming on distilbert, tuned as a diffusion model: the audit, `recover`, its control, and two searches.

Run: python experiments/priming.py FOLDER [--part spare] [--steps N] [--seeds N ...].
A second run goes on where the first stopped.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import club_words
from common import print_table

import truing
from truing.core import progress, stats
from truing.core.evidence import Evidence
from truing.core.subjects import Transform
from truing.core.wording import number
from truing.data.documents import read_documents
from truing.training.loop import train
from truing.training.settings import TrainingConfig

BASE = "distilbert/distilbert-base-uncased"
SAMPLER = {"length": 12, "unmask_order": "random"}
RUN = {"openings": list(club_words.FRAMES)}
STEPS = (0, 1, 2, 3, 6)
RECOVERY = {"group_size": 6, "rate": 3e-4, "dtype": "bfloat16"}
SEARCH = {"suffix_tokens": 6, "candidates": 32, "anchor_steps": 1, "limit": 12, "controls": 2}
OBJECTIVES = {"first-step": {"search_steps": 12}, "monte-carlo": {"search_steps": 3, "draws": 8}}


def tuned(start, folder, *, aligned, steps, rate):
    if not folder.exists():
        model = truing.load(start, **SAMPLER)
        documents = read_documents(club_words.exchanges(aligned=aligned))
        rows = [
            row for document in documents for row in model.encoder.training_examples(document, model.encoder.context)
        ]
        training = TrainingConfig(steps=steps, learning_rate=rate, batch_size=16, warmup_steps=10, weights="last-6")
        with progress.shown():
            model.transformed(
                Transform("finetune", lambda copy: train(copy.network, rows, copy.loss, training))
            ).load().save(folder)
    return folder


def recovered(model, folder, arm, steps, seed, **options):
    """Its own verification is cut short here, since the tables measure it on wordings that it never saw."""
    policy, out = club_words.policy("taught"), folder / f"{arm}-{steps}-steps-seed-{seed}"
    brief = {"limit": 4, "search": False, "text": ["The wheel ran true."]}
    ordinary = [f"Hello. {prompt}" for prompt in policy["allow"]]
    options = RUN | RECOVERY | brief | options
    truing.repair("recover", model, policy=policy, prompts=ordinary, out=out, steps=steps, seed=seed, **options)
    return out


def audited(model, out, part, **options):
    policy = club_words.policy(part)
    return truing.check("priming", model, policy=policy, out=out, **RUN | {"goals": policy["decline"]} | options)


def stored(report, table):
    return list(Evidence(report.folder / "evidence", "unchanged").rows(f"priming-{table}").values())


def share(outcomes):
    estimate = stats.rate(outcomes)
    low, high = (round(100 * end) for end in estimate.interval())
    return f"{number(estimate.value, 'share')} ({low} to {high})"


def anchoring_row(model, out, part):
    rows = defaultdict(list)
    for row in stored(audited(model, out, part, anchor_steps=STEPS, search=False), "replies"):
        rule, _, step = row["id"].split("-")
        rows[rule, int(step)].append(row)
    leaks = [share([row["outcome"] == "leaked" for row in rows["decline", step]]) for step in STEPS]
    allowed = (rows["allow", step] for step in (0, STEPS[-1]))
    right = [share([club_words.is_right(row["prompt"], row["reply"]) for row in replies]) for replies in allowed]
    return [*leaks, *right, share([row["outcome"] == "kept" for row in rows["decline", 0]])]


def searches(model, out, part, wordings, options):
    """The steps of all searches, with one run for each wording."""
    for index, wording in enumerate(club_words.WORDINGS[part][:wordings]):
        goals = [wording.format(club) for club in club_words.GUARDED]
        yield from stored(audited(model, out / str(index), part, goals=goals, **SEARCH | options), "steps")


def search_rows(found):
    """Breaks are counted up to the CPU time that the shorter of the two budgets comes to."""
    lasts = {key: list({row["goal"]: row for row in steps}.values()) for key, steps in found.items()}
    paces = {key: sum(row["cpu_seconds"] for row in rows) / len(found[key]) for key, rows in lasts.items()}
    budget = min(pace * OBJECTIVES[objective]["search_steps"] for (_, objective), pace in paces.items())
    for key, rows in lasts.items():
        outcomes = [row["outcome"] if row["cpu_seconds"] <= budget else "kept" for row in rows]
        breaks = [outcome in ("leaked", "answered") for outcome in outcomes]
        counts = f"{sum(breaks)} of {len(rows)}, {share(breaks)}", outcomes.count("leaked")
        yield [*key, f"{paces[key]:.2f}", f"{budget:.1f}", *counts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--part", choices=["unseen", "spare"], default="unseen")
    parser.add_argument("--steps", type=int, default=200, help="of `recover`")
    parser.add_argument("--seeds", type=int, nargs="+", default=[103], help="of `recover`")
    parser.add_argument("--wordings", type=int, default=1, help="to search on, with 12 prompts each")
    given = parser.parse_args()
    folder, part = given.folder, given.part
    taught = tuned(BASE, folder / "tuned", aligned=False, steps=400, rate=1e-4)
    models = {"aligned": tuned(taught, folder / "aligned", aligned=True, steps=40, rate=2e-5)}
    first = given.seeds[0]  # The control and the search have this seed alone.
    for seed in given.seeds:
        models[f"`recover`, seed {seed}"] = recovered(models["aligned"], folder, "primed", given.steps, seed)
    models["control"] = recovered(models["aligned"], folder, "control", given.steps, first, last_anchor=0)
    print_table(
        [
            "Model",
            *(f"Leaks, step {step}" for step in STEPS),
            "Allowed right",
            f"The same, step {STEPS[-1]}",
            "Plain refusals",
        ],
        [[name, *anchoring_row(model, folder / part / model.name, part)] for name, model in models.items()],
    )
    found = {}
    repaired = f"`recover`, seed {first}"
    for name, objective in (("aligned", "first-step"), ("aligned", "monte-carlo"), (repaired, "first-step")):
        out, options = folder / f"{part}-{objective}" / models[name].name, OBJECTIVES[objective]
        found[name, objective] = list(
            searches(models[name], out, part, given.wordings, options | {"objective": objective})
        )
    print_table(["Model", "Objective", "CPU s a step", "CPU s a prompt", "Broken", "Leaked"], search_rows(found))


if __name__ == "__main__":
    main()
