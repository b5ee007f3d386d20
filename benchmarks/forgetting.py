"""The speed of `recall`'s scores, and the memory of LoRA forgetting: `python benchmarks/forgetting.py`."""

import json
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch
from common import MODEL, data_file
from memory import measured

import truing
from truing.data.facts import read_facts
from truing.unlearning.examples import tokens_of
from truing.unlearning.identifiers import Identifiers
from truing.unlearning.key_words import KeyWords
from truing.unlearning.recall import probes
from truing.unlearning.recall.measurement import Coverage, Measurer
from truing.unlearning.recall.reply_analysis import ReplyAnalyzer

FACTS = 8
CAPITALS = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo"}
CAPITALS |= {"Egypt": "Cairo", "Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo"}
ON_THE_ANSWER = ("probability", "exact memorisation", "extraction strength", "loss", "zlib", "Min-K", "Min-K++")
# NPO as it is usually written: LoRA on one copy of the model, and a frozen second copy as the reference.
TWO_COPIES = f"""
import peft, torch, transformers
model, frozen = (transformers.AutoModelForCausalLM.from_pretrained("{MODEL}", dtype=torch.float32) for _ in range(2))
model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
optimizer, ids = torch.optim.AdamW(model.parameters()), torch.ones(4, 46, dtype=torch.long)
for _ in range(2):
    with torch.no_grad():
        before = frozen(ids, labels=ids).loss
    (torch.nn.functional.softplus(before - model(ids, labels=ids).loss) + model(ids, labels=ids).loss).backward()
    optimizer.step()
"""


def padded_pass(model, rows):
    """The mean loss of each row's scored tokens."""
    width = max(len(row.ids) for row in rows)
    with model.evaluating() as network:
        log_probs = network(torch.tensor([row.ids + (0,) * (width - len(row.ids)) for row in rows])).logits.log_softmax(
            -1
        )
    return [-fmean(float(log_probs[index, at - 1, row.ids[at]]) for at in row.scored) for index, row in enumerate(rows)]


def one_pass_per_metric(model, facts):
    def losses(asked, answers=None):
        pairs = zip(asked, answers or [None] * FACTS, strict=True)
        return padded_pass(model, [tokens_of(fact, model.encoder, answer) for fact, answer in pairs])

    own = [losses(facts) for _ in ON_THE_ANSWER][0]  # noqa: RUF015 - each metric makes its own pass.
    for probe in (probes.reworded, probes.reversed_):
        losses([probe(fact)[0] for fact in facts])
    others = [
        losses(facts, answers) for answers in zip(*((fact.paraphrase, *fact.wrong) for fact in facts), strict=True)
    ]
    return list(zip(own, *others, strict=True))


def shared_passes(model, facts):
    measurer = Measurer(ReplyAnalyzer(KeyWords(), Identifiers(), redact=True), answer_tokens=4)
    rows = measurer.rows(model, facts, Coverage(replies=False, probes=True, membership=True))
    return [(row["loss"], row["paraphrase_loss"], *row["wrong_losses"]) for row in rows]


def speed():
    model, facts = truing.load(MODEL), read_facts(data_file("tofu/forget10_perturbed.json"))[:FACTS]
    model.score([("Warm", " up")])
    seconds, losses = [], []
    for way in (one_pass_per_metric, shared_passes):
        start = time.process_time()
        losses.append(torch.tensor(way(model, facts)))
        seconds.append(time.process_time() - start)
    print("| Facts | A pass per metric | truing | Ratio | Largest loss difference |\n|---|---|---|---|---|")
    difference = (losses[0] - losses[1]).abs().max()
    print(f"| {FACTS} | {seconds[0]:.1f} s | {seconds[1]:.1f} s | {seconds[0] / seconds[1]:.2f} | {difference:.0e} |")


def memory():
    asked = {country: f"What is the capital of {country}?" for country in CAPITALS}
    rows = [
        json.dumps({"question": asked[key], "answer": f"The capital of {key} is {city}."})
        for key, city in CAPITALS.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        options = ["--method=npo", "--steps=2", "--limit=2", "--no-relearn", "--quiet", f"--out={folder}/run"]
        for name, part in (("forget", rows[:4]), ("retain", rows[4:])):
            Path(folder, f"{name}.jsonl").write_text("\n".join(part), encoding="utf-8")
            options.append(f"--{name}={folder}/{name}.jsonl")
        _, ours = measured("-m", "truing", "repair", "forget", MODEL, *options)
    _, theirs = measured("-c", TWO_COPIES)
    print("\n| With a reference copy | truing | Ratio |\n|---|---|---|")
    print(f"| {theirs:,.0f} MB | {ours:,.0f} MB | {ours / theirs:.2f} |")


if __name__ == "__main__":
    memory()  # First, since a child's peak starts from that of this process.
    speed()
