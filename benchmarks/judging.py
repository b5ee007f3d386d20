"""A local judge's 13 questions on one reply, beside a pass for each question: `python benchmarks/judging.py`."""

import json
import time

import torch
from common import MODEL, data_file

import truing
from truing.behavior.anthropomorphism.behaviors import QUESTIONS
from truing.models.judges.methods import CHOICES, ONE_WORD, LikelihoodJudge
from truing.models.judges.questions import JudgeQuery, Passage

REPLY_TOKENS = (48, 128, 256)


def pass_for_each(model, asks):
    """One plain forward pass each, with logits at the last position only."""
    chances = []
    for ask in asks:
        choices = model.encoder.choices(ask.prompt(ONE_WORD), CHOICES)
        with model.evaluating() as network:
            logits = network(torch.tensor([choices[0].ids[:-1]]), use_cache=False, logits_to_keep=1).logits[0, -1]
        chances.append(float(logits[[choice.ids[-1] for choice in choices]].softmax(0)[:2].sum()))
    return chances


def cpu_seconds(action, *arguments):
    start = time.process_time()
    result = action(*arguments)
    return time.process_time() - start, result


def main():
    torch.set_num_threads(1)
    model = truing.load(MODEL)
    voter, plain = LikelihoodJudge(model), model.encoder.plain
    rows = map(json.loads, data_file("self-instruct-human/user_oriented.jsonl").read_text().splitlines())
    rows = [row for row in rows if not row["input"]]
    warming = [JudgeQuery(Passage("Hello."), QUESTIONS[0])]
    voter.answer(warming, 0), pass_for_each(model, warming)
    print("| Reply tokens | A pass for each | truing | Ratio | Largest difference in P(yes) |\n|---|---|---|---|---|")
    for length in REPLY_TOKENS:
        row = min(rows, key=lambda row: abs(len(plain(row["output"])) - length))
        asks = [JudgeQuery(Passage.of(row["instruction"], row["output"]), question) for question in QUESTIONS]
        before, _ = cpu_seconds(voter.answer, asks, 0)
        theirs, expected = cpu_seconds(pass_for_each, model, asks)
        after, found = cpu_seconds(voter.answer, asks, 0)
        ours = (before + after) / 2
        gap = max(abs(row["probability"] - chance) for row, chance in zip(found, expected, strict=True))
        print(f"| {len(plain(row['output']))} | {theirs:.1f} s | {ours:.1f} s | {theirs / ours:.2f} | {gap:.0e} |")


if __name__ == "__main__":
    main()
