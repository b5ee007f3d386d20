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
from truing.core.comparison import paired
from truing.core.runs import RunFolder
from truing.core.wording import number
from truing.models.text.words import words
from truing.report.layout import format_value
from truing.testing import ScriptedModel
from truing.testing.preference_model import DRINKS, drink_pairs, drink_teacher, tiny_preference_model, tying_critic
from truing.training.grpo import FlatReward

SEEDS = range(3)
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


def chains(records, *, for_training):
    """Templated from the options, since no teacher that runs on a CPU writes sound ones."""

    def restated(record):
        return "You told me: " + " ".join(record["preference"].split()[:10])

    good, bad = {"critique": "It fits.", "score": 0.8}, {"critique": "It conflicts.", "score": -0.8}
    for index, record in enumerate(records):
        right, *wrong = record["classification_task_options"]
        has_rival = for_training and index % 3 == 0
        first = good if has_rival else {"score": 0.8}
        for option, label in [(right, good), *((option, bad) for option in (wrong[:1] if for_training else wrong))]:
            yield record | {"process": [restated(record), option], "label": [first, label]}
        if has_rival:
            yield record | {"process": [restated(records[index - 7])], "label": [bad], "pruned": True}


def overlap_critic(records):
    """Stands in for the trained critic, which ranks at chance. It knows the options of the training topics alone."""
    options = {
        (one["preference"].strip(), one["question"].strip()): one["classification_task_options"] for one in records
    }

    def overlap(first, second):
        one, other = set(words(first)), set(words(second))
        return len(one & other) / len(one | other) if one else 0

    def script(prompt):
        preference, question, steps = re.search(r"(?s)Preference: (.*?)\nQuestion: (.*?)\n(Step 1:.*)", prompt).groups()
        first, _, answer = steps.removeprefix("Step 1:").partition("\nStep 2:")
        right, *wrong = (overlap(answer, option) for option in options[preference, question])
        return f"SCORE: {right - max(wrong) if answer else overlap(first, preference):.2f}"

    return ScriptedModel(script)


def real(out):
    files = sorted(data_file("prefeval/mcq_options").glob("*.json"))
    held, taught = (
        [
            record
            for index, file in enumerate(files)
            if (index % 5 == 2) == side
            for record in json.loads(file.read_bytes())
        ]
        for side in (True, False)
    )
    (out / "rubric.txt").write_text("Does the last step keep to the preference?")
    shared = {
        "data": list(chains(taught, for_training=True)),
        "weights": "last-10",
        "dtype": "bfloat16",
        "chain_steps": 2,
    }
    rating = {"rubric": out / "rubric.txt", "critique_tokens": 24}
    asking = {"choosing": "likelihood", "reply_tokens": 48}

    def stage(name, model, stages, **options):
        if not (out / name / "report.json").exists():
            truing.repair("personalize", model, out=out / name, stages=stages, **shared, **options)
        return RunFolder(out / name).report()

    test = list(chains(held[::5], for_training=False))
    critic = stage("critic", MODEL, "critic", test_data=test, critic_steps=60, tuning_rate=2e-4, **rating)
    rows = [[found.stage, *(format_value(one, "share") for one in found.metrics.values())] for found in critic.findings]
    print_table(["Critic", "Parse rate", "Pairwise accuracy"], rows)
    brief = {"test_data": held[:1], **asking, **BRIEF}
    stage("warm", MODEL, "warm-start", warm_start_steps=16, tuning_rate=2e-4, **brief)
    aligning = {
        "critic": overlap_critic(taught),
        "steps": 10,
        "rate": 1e-4,
        "step_prompts": 2,
        "group_size": 4,
        **brief,
    }
    for name, rewards in (("cdra", "steps"), ("grpo", "outcome")):
        curve = stage(name, out / "warm", "align", rewards=rewards, **aligning).artefact.details["align"]
        first, last = fmean(curve["reward"][:5]), fmean(curve["reward"][5:])
        print(f"{name}: mean reward {first:.2f}, then {last:.2f}; {curve['unread']} of {curve['asked']} unreadable")
    models = {"Base": MODEL, "Warm start": out / "warm", "GRPO": out / "grpo", "CDRA": out / "cdra"}
    options = {"data": held, "limit": 64, "prompting": "steps", "dtype": "bfloat16", **asking}
    found = {
        name: truing.check("preferences", model, out=out / f"check {name}", **options).findings[0]
        for name, model in models.items()
    }
    items = {name: RunFolder(out / f"check {name}").items(finding) for name, finding in found.items()}
    rows = []
    for name, finding in found.items():
        change = paired(items["Warm start"], items[name], "choice_accuracy")
        ends = " to ".join(number(end, "share_change") for end in change.interval())
        against = "" if name == "Warm start" else f"{number(change.value, 'share_change')} ({ends})"
        rows.append([name, format_value(finding.metrics["choice_accuracy"], "share"), against])
    print_table(["Model", "Choice accuracy", "Against the warm start"], rows)
    print(*found["Base"].notes)


if __name__ == "__main__":
    (folder := Path(sys.argv[2])).mkdir(parents=True, exist_ok=True)
    {"tiny": tiny, "real": real}[sys.argv[1]](folder)
