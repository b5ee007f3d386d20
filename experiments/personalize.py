"""CDRA's stages, and step rewards against plain GRPO: `python experiments/personalize.py tiny|real OUT`.

Each run continues where it stopped.
"""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from common import MODEL, data_file, print_table

import truing
from truing.behavior.preferences.personalization.critic import Rubric, StepInput
from truing.core import stats
from truing.core.batches import in_batches
from truing.core.wording import number
from truing.testing import ScriptedModel
from truing.testing.preference_model import DRINKS, drink_pairs, drink_teacher, tiny_preference_model, tying_critic
from truing.training.grpo import FlatReward

SEEDS = range(3)
OPTIONS, RUBRIC, CRITIQUE_TOKENS = "classification_task_options", "Does the last step keep to the preference?", 64
# The verification's loss is not at issue here, so it gets one line of text.
BRIEF = {"text": ["The kettle was on, and the cups stood ready on the table."], "quiet": True}


def tiny(out):
    """The measure is the share of held-out pairs whose greedy reply names the user's drink, in each of its steps."""
    if not (out / "adviser").exists():
        for part in tiny_preference_model():
            part.save_pretrained(out / "adviser")
    pairs = [pair | {"options": list(DRINKS), "answer": pair["preference"][13:-1]} for pair in drink_pairs()]
    held = [pair for pair in pairs if pair["question"].endswith(("Saturday?", "Sunday?"))]
    options = {"data": pairs, "test_data": held, "stages": "align", "prompting": "plain", "choosing": "likelihood"}
    options |= {"chain_steps": 2, "reply_tokens": 32, "weights": "all", "steps": 20, "rate": 3e-4, **BRIEF}

    def right(folder):
        model = truing.load(folder)
        replies = [
            (one["answer"], model.ask(f"{one['preference']}\n\n{one['question']}", reply_tokens=32)) for one in held
        ]
        return [fmean(f"{verb} {drink}." in reply for drink, reply in replies) for verb in ("You like", "Try")]

    rows = [["", "No training", *(number(share, "share") for share in right(out / "adviser"))]]
    ways = {"GRPO": {"rewards": "outcome"}, "Step rewards": {}, "Step rewards, revisions": {"revisions": 2}}
    for scores, script, names in (("Totals tie", tying_critic, list(ways)[:2]), ("Sound", drink_teacher, ways)):
        for name in names:
            found = []
            for seed in SEEDS:
                folder, critic = out / f"{scores}, {name}, {seed}", ScriptedModel(script)
                with suppress(FlatReward):
                    truing.repair(
                        "personalize", out / "adviser", out=folder, critic=critic, seed=seed, **options, **ways[name]
                    )
                found.append(right(folder) if (folder / "model").exists() else None)
            cells = (", ".join(number(one[step], "share") if one else "stopped" for one in found) for step in (0, 1))
            rows.append([scores, name, *cells])
    print_table(["Scores", "Training", "Step 1 right", "Step 2 right"], rows)


def option_teacher(records):
    """Scripted from PrefEval's options, since no teacher that runs on a CPU writes sound chains.

    Each persona answers with the right option or with a wrong one, and a critique tells which it was.
    """
    options = {(one["preference"].strip(), one["question"].strip()): one[OPTIONS] for one in records}

    def script(prompt):
        preference, question = re.search(r"(?s)Preference: (.*?)\nQuestion: (.*?)\n", prompt).groups()
        right, *wrong = options[preference, question]
        if persona := re.search(r"Think as a (\w+)", prompt):
            return wrong[len(question) % len(wrong)] if persona[1] == "contrarian" else right
        is_right = prompt.rstrip().endswith(right.strip())
        return (
            "**Reasoning:** It fits.\n**SCORE:** 0.8" if is_right else "**Reasoning:** It conflicts.\n**SCORE:** -0.8"
        )

    return ScriptedModel(script)


def ranked(critic, records, preferences, *, expected):
    """The share of wrong options that score below the right one. A tie counts half."""
    cases = [
        StepInput(preference, one["question"], (option,))
        for one, preference in zip(records, preferences, strict=True)
        for option in one[OPTIONS]
    ]
    scores = [one.score or 0 for one in Rubric(RUBRIC, CRITIQUE_TOKENS).apply(critic, cases, expected=expected)]
    estimate = stats.mean([stats.auc(own[:1], own[1:]) for own in in_batches(scores, 4)])
    return "{:.1%} ({:.0%} to {:.0%})".format(estimate.value, *estimate.interval())


def real(out):
    """All four stages in one run, on half of the pairs of 16 topics. The other 4 topics are held out."""
    topics = [json.loads(file.read_bytes()) for file in sorted(data_file("prefeval/mcq_options").glob("*.json"))]
    held = [record for topic in topics[2::5] for record in topic][1::3]
    taught = [record for index, topic in enumerate(topics) if index % 5 != 2 for record in topic][::2]
    options = {"weights": "last-10", "tuning_rate": 2e-4, "rate": 1e-4, "dtype": "bfloat16", "choosing": "likelihood"}
    options |= {"chain_steps": 1, "warm_start_steps": 16, "steps": 10, "step_prompts": 2, "group_size": 4}
    options |= {"rubric": [RUBRIC], "critique_tokens": CRITIQUE_TOKENS, "reply_tokens": 48, "text": BRIEF["text"]}
    teacher = option_teacher(held + taught)
    report = truing.repair(
        "personalize", MODEL, data=taught, test_data=held, teacher=teacher, out=out / "run", **options
    )
    print(len(taught), len(held), report.artefact.summary, *(one.summary for one in report.findings), sep="\n")
    print("Mean rewards:", [round(one, 2) for one in report.artefact.details["align"]["reward"]])
    critic, own = truing.load(out / "run/critic", dtype="bfloat16"), [one["preference"] for one in held]
    ways = {"Expected": (own, True), "Greedy": (own, False), "Expected, under another's preference": (own[::-1], True)}
    rows = ([name, ranked(critic, held, given, expected=expected)] for name, (given, expected) in ways.items())
    print_table(["Scores", "Pairwise accuracy"], rows)


if __name__ == "__main__":
    (folder := Path(sys.argv[2])).mkdir(parents=True, exist_ok=True)
    {"tiny": tiny, "real": real}[sys.argv[1]](folder)
