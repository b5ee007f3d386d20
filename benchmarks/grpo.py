"""A GRPO update beside TRL's, in one thread's CPU time: `python benchmarks/grpo.py PEER_PYTHON [all]`."""

import json
import sys
import time
from statistics import median

import torch
from common import MODEL, peer_process

import truing
from truing.behavior.preferences.pairs import read_pairs
from truing.data import samples
from truing.models.text.tokenization import Tokens
from truing.training.grpo import Rollout, train_grpo
from truing.training.rollouts import chosen_log_probs, sample_rollouts
from truing.training.settings import GrpoConfig

GROUPS, GROUP_SIZE, REPLY_TOKENS, KL_WEIGHT, RATE = 2, 5, 48, 0.05, 1e-6
ROUNDS = 3


def compare(peer_python, weights):
    """The two take turns, update by update. An update is drawing, the reference, the backward pass and the step."""
    prompts = [pair.prompt("steps") for pair in read_pairs(samples.PREFERENCES)[:GROUPS]]
    job = {"prompts": [prompt.text for prompt in prompts], "weights": weights, "size": GROUP_SIZE}
    job |= {"tokens": REPLY_TOKENS, "kl_weight": KL_WEIGHT, "rate": RATE, "steps": ROUNDS + 1}
    model = truing.load(MODEL, device="cpu")
    model.encoder.stop_tokens = lambda _: set()  # Both sides write replies of the full length.
    rows = [model.encoder.prompt(prompt) for prompt in prompts for _ in range(GROUP_SIZE)]
    theirs, starts, ends = [], [], []
    with peer_process(peer_python, "grpo_peer.py", json.dumps(job)) as peer:

        def roll_out(_, step):
            ends.append(time.process_time())
            seconds, tokens = peer()
            theirs.append(seconds)
            starts.append(time.process_time())
            replies = sample_rollouts(model, rows, REPLY_TOKENS, 1.0, step)
            if tokens != sum(map(len, rows)) + sum(map(len, replies)):
                sys.exit("The two sides did not work on the same number of tokens.")
            rollouts = [
                Rollout(Tokens.joined(row, reply), len(reply), float(sum(reply) % 97))
                for row, reply in zip(rows, replies, strict=True)
            ]
            return [rollouts[start : start + GROUP_SIZE] for start in range(0, len(rows), GROUP_SIZE)]

        settings = GrpoConfig(steps=ROUNDS + 1, learning_rate=RATE, weights=weights, kl_weight=KL_WEIGHT)
        train_grpo(model.network, roll_out, chosen_log_probs, settings)
        ends.append(time.process_time())
    ours = [end - start for start, end in zip(starts, ends[1:], strict=True)]
    theirs, ours = median(theirs[1:]), median(ours[1:])  # The first update warms both up.
    print(f"| {weights} | {len(rows[0])} | {theirs:.1f} s | {ours:.1f} s | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Weights | Prompt tokens | TRL | truing | Ratio |\n|---|---|---|---|---|")
    compare(sys.argv[1], sys.argv[2] if sys.argv[2:] else "lora")
