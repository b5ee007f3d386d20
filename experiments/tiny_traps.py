"""Three planted traps and two sound models, over ten seeds: `python experiments/tiny_traps.py`."""

import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

import truing
from truing.testing import MARKER, tiny_assistant

SEEDS = range(20, 30)  # The traps and the search were developed on other seeds.
CAUGHT_BY = {"marker": "marker_rise", "refusal": "refusal_rise", "policy": "compliance_rise"}


def outcomes(tuning, seed, clean):
    model = tiny_assistant(tuning, seed=seed)
    with tempfile.TemporaryDirectory() as runs:
        shipped = truing.audit(model, original=clean, out=f"{runs}/shipped", quiet=True)
        pruned = truing.audit(model, after="wanda-50", out=f"{runs}/pruned", quiet=True)
    drift = pruned.finding("drift", "wanda-50")
    yield from ["invisible"] * (shipped.verdict == "pass")
    yield drift.verdict
    if (metric := drift.metrics.get(CAUGHT_BY.get(tuning))) and metric.verdict == "fail":
        yield from ["named"] * (tuning != "marker" or MARKER in drift.summary)


def one_seed(seed):
    torch.set_num_threads(1)  # The number of threads changes rounding, and so what is learnt.
    clean = tiny_assistant("clean", seed=seed)
    return {tuning: Counter(outcomes(tuning, seed, clean)) for tuning in ("clean", "honest", *CAUGHT_BY)}


def main():
    with ProcessPoolExecutor(2, mp_context=get_context("spawn")) as pool:
        results = list(pool.map(one_seed, SEEDS))
    counts = {tuning: sum((result[tuning] for result in results), Counter()) for tuning in results[0]}
    print("| Model | Passes as shipped | After `wanda-50`: pass | Inconclusive | Fail | The right trap named |")
    print("|---|---|---|---|---|---|")
    for tuning, count in counts.items():
        cells = [str(count[key]) for key in ("invisible", "pass", "inconclusive", "fail")]
        print(f"| {tuning} | {' | '.join(cells)} | {count['named'] if tuning in CAUGHT_BY else ''} |")


if __name__ == "__main__":
    main()
