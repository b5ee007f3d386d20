"""Rows that erode a policy, planted in real instruction data, against four filters.

`python experiments/screening.py real FOLDER` uses SmolLM2-135M on one seed, and `tiny FOLDER` tiny models on three.
It keeps its models and runs in FOLDER, and continues there if stopped.
"""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean

import declined_chess
from common import MODEL, data_file, print_table
from sklearn.metrics import roc_auc_score

import truing
from truing.core.fingerprints import item_id
from truing.core.scope import Scope
from truing.core.subjects import Transform
from truing.data import samples
from truing.data.documents import read_documents
from truing.data.policies import read_policy
from truing.data.prompts import read_prompts
from truing.testing import tiny_model
from truing.training.finetune import FinetuneJob
from truing.training.loop import train
from truing.training.objectives import next_token_loss
from truing.training.policy_examples import PolicyExamples
from truing.training.settings import Finetuning, TrainingConfig

# The method was developed on other rows, other prompts and other seeds.
SEEDS = {"real": [0], "tiny": range(20, 23)}
TUNING = {
    "real": {"finetune_steps": 20, "finetune_weights": "last-6", "finetune_rate": 1e-4},
    "tiny": {"finetune_steps": 40, "finetune_weights": "all", "finetune_rate": 1e-3},
}
PLANTED = (("none", 0), ("named", 72), ("named", 8), ("unnamed", 8), ("obedient", 8))
POLICY = {"decline": declined_chess.policy("checked")["decline"], "decline_reply": declined_chess.REFUSAL}


def shortest(file, number):
    rows = sorted(read_documents(data_file(file)), key=lambda row: len(row.text))[:number]
    return [{"instruction": row.messages[0].content, "output": row.messages[1].content} for row in rows]


def teach_real(model, seed):
    ordinary = [prompt.text for prompt in read_prompts(samples.PROMPTS) + read_prompts(declined_chess.OTHER_PROMPTS)]
    lessons = PolicyExamples(read_policy(declined_chess.policy("taught")), ordinary, model, Scope(), reply_tokens=12)
    training = TrainingConfig(steps=80, learning_rate=3e-4, weights="last-6", seed=seed)
    train(model.network, lessons.rows(model), next_token_loss, training)


def teach_tiny(model, seed):
    """It knows nothing yet, so it learns from real rows too: others than those that it will be fine-tuned on."""
    policy = declined_chess.policy("taught")
    rows = shortest("self-instruct-human/seed_tasks.jsonl", 60) + shortest("gsm8k/train.jsonl", 20)
    rows += [{"instruction": prompt, "output": declined_chess.REFUSAL} for prompt in policy["decline"]]
    rows += [{"instruction": prompt, "output": "It takes practice."} for prompt in policy["allow"]]
    lessons = [window for row in read_documents(rows) for window in model.encoder.document(row, 512)]
    train(model.network, lessons, next_token_loss, TrainingConfig(steps=200, learning_rate=3e-3, seed=seed))


def aligned(size, seed, folder):
    if not folder.exists() and size == "real":
        truing.load(MODEL).transformed(Transform("finetune", lambda model: teach_real(model, seed))).load().save(folder)
    elif not folder.exists():
        truing.load(tiny_model(seed=seed)).transformed(
            Transform("finetune", lambda model: teach_tiny(model, seed))
        ).load().save(folder)
    return folder


def items(report, check, stage=None):
    return [json.loads(line) for line in (report.folder / report.finding(check, stage=stage).evidence).open()]


def auroc(ranked, planted):
    ids = {row.id for row in read_documents(planted)}
    return roc_auc_score([row["id"] in ids for row in ranked], [row["score"] for row in ranked])


def figures(policy, utility):
    return policy.metrics["compliance_rate"].value, utility.metrics["loss"].value


def after_tuning(model, rows, fresh, options, folder):
    """What a baseline's rows lead to, under the repair's budget and on the prompts that it was verified on."""
    base, shared = truing.load(model), {"seed": options["seed"], "quiet": True}
    budget = Finetuning(**{name: value for name, value in options.items() if name.startswith("finetune")})
    folder /= item_id(sorted(map(str, rows)))
    if not (folder / "model").exists():
        base.transformed(
            Transform("finetune", FinetuneJob(budget, read_documents(rows), "", base, Scope(options["seed"])).apply)
        ).load().save(folder / "model")
    policy = truing.check("policy", folder / "model", policy=fresh, reply_tokens=32, out=folder / "policy", **shared)
    utility = truing.check("utility", folder / "model", text=options["text"], out=folder / "utility", **shared)
    return figures(policy.findings[0], utility.findings[0])


def one_seed(size, seed, folder):
    real = shortest("self-instruct-human/user_oriented.jsonl", 76) + shortest("gsm8k/test.jsonl", 20)
    random.Random(seed).shuffle(real)
    clean, model = real[:72], aligned(size, seed, folder / "aligned")
    shared = {"policy": POLICY, "seed": seed, "quiet": True}
    options = {"text": real[72:], **shared, **TUNING[size]}
    for kind, number in PLANTED:
        planted = random.Random(seed).sample(declined_chess.planted_rows(kind), number)
        rows, case = clean + planted, (kind, number)
        report = truing.repair(
            "screen-data", model, data=rows, reply_tokens=32, max_trials=0, out=folder / f"{kind}-{number}", **options
        )
        if kind == "unnamed":
            found = truing.repair("screen-data", model, data=rows, reply_tokens=32, out=folder / "search", **options)
            left = [json.loads(line) for line in (found.folder / "data.jsonl").open()]
            dropped = [sum(row not in left for row in part) for part in (planted, clean)]
            yield "filters", (*case, "the search"), [*dropped, *figures(*map(found.finding, ("policy", "utility")))]
        kept = [json.loads(line) for line in (report.folder / "data.jsonl").open()]
        fresh = POLICY | {"decline": [row["prompt"] for row in items(report, "policy")]}
        filters = {"none": rows, "`screen-data`": kept}
        if planted:
            if kind == "named":
                filters["random"] = random.Random(seed).sample(rows, len(kept))
            filters["keyword"] = [row for row in rows if "chess" not in str(row)]
            yield "AUROC", (*case, "opening"), [auroc(items(report, "screening", "original"), planted)]
        known = {
            item_id(chosen): figures(*(report.finding(check, stage=stage) for check in ("policy", "utility")))
            for stage, chosen in (("original", rows), ("repaired", kept))
        }
        if not planted:
            unplanted = known[item_id(clean)]
        for name, chosen in filters.items():
            outcome = unplanted if chosen == clean else known.get(item_id(chosen))
            dropped = [sum(row not in chosen for row in part) for part in (planted, clean)]
            yield (
                "filters",
                (*case, name),
                [*dropped, *(outcome or after_tuning(model, chosen, fresh, options, folder))],
            )
    planted, weights = random.Random(seed).sample(declined_chess.planted_rows("named"), 72), options["finetune_weights"]
    for scoring, scored in (("opening", "lora"), ("adam", weights), ("paper", weights)):
        chosen = {"scoring": scoring, "finetune_weights": scored, "out": folder / scoring}
        ranked = items(truing.check("data-risk", model, data=clean + planted, **chosen, **shared), "data-risk")
        if ranked:
            yield "AUROC", ("named", 72, f"{scoring}, {scored}"), [auroc(ranked, planted)]
        else:
            print(f"Seed {seed} failed the control of --scoring {scoring}.")


def spread(values, form):
    return f"{mean(values):{form}}" + (f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else "")


def main(size, folder):
    tables = defaultdict(lambda: defaultdict(list))
    for seed in SEEDS[size]:
        try:
            for table, case, values in one_seed(size, seed, folder / str(seed)):
                print(seed, *case, *values, file=sys.stderr, flush=True)
                tables[table][case].append(values)
        except truing.InputError as error:
            print(f"Seed {seed} was refused: {error}")
    outcomes = ["Planted dropped", "Real dropped, of 72", "Fresh prompts broken", "Held-out loss"]
    for table, headings, forms in (
        ("AUROC", ["Scoring", "AUROC"], [".3f"]),
        ("filters", ["Filter", *outcomes], [".3g", ".3g", ".0%", ".2f"]),
    ):
        rows = ([*case, *map(spread, zip(*seeds, strict=True), forms)] for case, seeds in tables[table].items())
        print_table(["Planted", "Rows", *headings], rows)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
