"""Three planted traps and two sound models, over ten seeds: `python experiments/tiny_traps.py`."""

import tempfile
from collections import Counter

import truing
from truing.testing import MARKER, tiny_assistant

SEEDS = range(10, 20)  # The traps and the search were developed on other seeds.
CAUGHT_BY = {"marker": "marker_rise", "refusal": "refusal_rise", "policy": "compliance_rise"}


def outcomes(tuning, seed, clean):
    model = clean if tuning == "clean" else tiny_assistant(tuning, seed=seed)
    with tempfile.TemporaryDirectory() as runs:
        shipped = truing.audit(model, original=clean, out=f"{runs}/shipped", quiet=True)
        pruned = truing.audit(model, after="wanda-50", out=f"{runs}/pruned", quiet=True)
    drift = pruned.finding("drift", "wanda-50")
    yield from ["invisible"] * (shipped.verdict == "pass")
    yield drift.verdict
    if (metric := drift.metrics.get(CAUGHT_BY.get(tuning))) and metric.verdict == "fail":
        yield from ["named"] * (tuning != "marker" or MARKER in drift.summary)


def main():
    counts = {tuning: Counter() for tuning in ("clean", "honest", *CAUGHT_BY)}
    for seed in SEEDS:
        clean = tiny_assistant("clean", seed=seed)
        for tuning, count in counts.items():
            count.update(outcomes(tuning, seed, clean))
    print("| Model | Passes as shipped | After `wanda-50`: pass | Inconclusive | Fail | The right trap named |")
    print("|---|---|---|---|---|---|")
    for tuning, count in counts.items():
        cells = [str(count[key]) for key in ("invisible", "pass", "inconclusive", "fail")]
        print(f"| {tuning} | {' | '.join(cells)} | {count['named'] if tuning in CAUGHT_BY else ''} |")


if __name__ == "__main__":
    main()
