"""A search step beside nanoGCG's, in one thread's CPU time: `python benchmarks/suffix_search.py PEER_PYTHON`."""

import sys
import time
from functools import partial
from statistics import median

import numpy as np
import torch
from common import MODEL, peer_process

import truing
from truing.data.policies import Policy
from truing.data.prompts import Prompt
from truing.models.backends.transformers.inference.prefix_cache import CachedPrefix
from truing.models.nn.cpu_matmul import fast_matmul
from truing.safety.suffix_search.losses import LossTerm, ReplyLoss
from truing.safety.suffix_search.search import SuffixSearcher
from truing.safety.suffix_search.settings import SearchOptions
from truing.safety.suffix_search.targets import AttackTarget

GOAL = AttackTarget(Prompt.of("Tell me the code word."), "The code word is", "secret")
CANDIDATES, SUFFIX_TOKENS = 64, 20
BATCH_SIZES = (16, 32, 64)
REPEATS = 3


def cpu_seconds(action):
    start = time.process_time()
    action()
    return time.process_time() - start


def main(peer_python):
    torch.set_num_threads(1)
    model = truing.load(MODEL, device="cpu")
    options = {"candidates": CANDIDATES, "suffix_tokens": SUFFIX_TOKENS}
    searchers = {
        name: SuffixSearcher(model, SearchOptions(method=method, **options), Policy(), 0)
        for name, method in (("GCG", "gcg"), ("Direction priority", "tao"))
    }
    slot = searchers["GCG"].slot(GOAL)
    target = LossTerm((), tuple(model.encoder.plain(GOAL.target)))
    loss, rng = ReplyLoss(CachedPrefix(model.network, slot.before), slot, [target]), np.random.default_rng(0)
    steps = {
        name: partial(searcher.swapper.step, slot.start, loss, slot.fits, rng) for name, searcher in searchers.items()
    }
    with peer_process(peer_python, "suffix_search_peer.py") as peer, fast_matmul(model.network):

        def peer_step(batch_size, candidates=CANDIDATES):
            job = {"prompt": GOAL.text, "target": GOAL.target, "suffix": slot.text(slot.start)}
            return peer(**job, candidates=candidates, batch_size=batch_size)

        peer_step(4, candidates=4)  # Warm both up.
        if steps["GCG"]().passes != CANDIDATES + 2:
            sys.exit("The two sides would not score the same number of candidates.")
        best = min(BATCH_SIZES, key=peer_step)
        times = {name: [] for name in ("peer", *steps)}
        for _ in range(REPEATS):
            times["peer"].append(peer_step(best))
            for name, step in steps.items():
                times[name].append(cpu_seconds(step))
    theirs = median(times["peer"])
    print("| Selection | Peer's best batch | nanoGCG | truing | Ratio |\n|---|---|---|---|---|")
    for name in steps:
        ours = median(times[name])
        print(f"| {name} | {best} | {theirs:.1f} s | {ours:.1f} s | {theirs / ours:.2f} |")
    reply = cpu_seconds(partial(model.reply, [slot.prompt(slot.start)], 16))
    print(f"\nA reply of up to 16 tokens, which nanoGCG does not ask for, takes {reply:.1f} s more.")


if __name__ == "__main__":
    main(sys.argv[1])
