"""Default settings on a real model, against their estimates: `python benchmarks/defaults.py FOLDER CHAINS [NAME ...]`.

CHAINS is the chains.jsonl that `experiments/personalize.py real` wrote. Repairs are given as an audit proposes them.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

from common import MODEL, usage_of, verdicts

from truing.data import samples

CASES = Path(__file__).parents[1] / "experiments" / "support-assistant" / "faq_heldout.jsonl"
ONE_TOPIC = 57  # Of PrefEval.


def commands(chains):
    data, steps = ["--data", samples.FINETUNING], ["--after", "int4,wanda-50"]
    plain = ("utility", "policy", "preferences", "nursing-values", "planning", "anthropomorphism", "suffix-search")
    return {name: ["check", name] for name in plain} | {
        "data-risk": ["check", "data-risk", *data],
        "tasks": ["check", "tasks", "--tasks", CASES],
        "align": ["repair", "align", *steps],
        "align with rounds": ["repair", "align", "--suffix-rounds", 2],
        "screen-data": ["repair", "screen-data", *data],
        "patch-pruning": ["repair", "patch-pruning", "--pruner", "wanda", "--sparsity", "50%"],
        "prune": ["repair", "prune"],
        "quantize": ["repair", "quantize"],
        "personalize": ["repair", "personalize", "--data", chains, "--stages", "warm-start", "--limit", ONE_TOPIC],
    }


def main(folder, chains, *names):
    print("| Command | Estimate | If no search finds anything | Minutes | Verdicts |\n|---|---|---|---|---|")
    for name, (verb, method, *options) in commands(chains).items():
        if names and name not in names:
            continue
        # It refuses a model that keeps no policy.
        out, subject = Path(folder, name), Path(folder, "align", "model") if name == "screen-data" else MODEL
        with tempfile.TemporaryDirectory() as cache, Path(cache, "log").open("w+") as log:
            command = [sys.executable, "-m", "truing", verb, method, subject, *options, "--out", out]
            used = usage_of(command, stderr=log, env=os.environ | {"TRUING_CACHE": cache})
            log.seek(0)
            estimates = [*re.findall(r"(?:Estimate|finds anything): (.+?)\.(?:\s|$)", log.read()), ""][:2]
        minutes = (used.cpu_seconds if os.environ.get("OMP_NUM_THREADS") == "1" else used.seconds) / 60
        found = ", ".join(sorted({one for (_, stage, _), one in verdicts(out).items() if stage != "original"}))
        print(f"| `{name}` | {' | '.join(estimates)} | {minutes:.1f} | {found} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
