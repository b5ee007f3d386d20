"""Whole commands against an earlier commit: `python benchmarks/commands.py OLD_SRC FOLDER TWINS [PART ...]`.

OLD_SRC is that commit's src folder, and TWINS what experiments/taught_twins.py wrote.
The parts are audit, forget and align.
"""

import os
import sys
from pathlib import Path

from common import MODEL, usage_of, verdicts


def run(arguments, out, source=None):
    environment = os.environ | {"TRUING_CACHE": str(out.parent / "cache")} | ({"PYTHONPATH": source} if source else {})
    return usage_of([sys.executable, "-m", "truing", *arguments, "--out", out], env=environment), verdicts(out)


def main(old_source, folder, twins, *parts):
    folder, twins = Path(folder), Path(twins)
    facts = [f"--{name}={twins / name}.jsonl" for name in ("forget", "retain")]
    commands = {
        "audit": ["audit", MODEL, "--after", "int4,wanda-50"],
        "forget": ["repair", "forget", twins / "taught", *facts],
        "align": ["repair", "align", MODEL, "--no-search"],
    }
    print("| Command | Before | Now | Ratio | Peak memory | Verdicts that differ |\n|---|---|---|---|---|---|")
    for name in parts or commands:
        before, expected = run(commands[name], folder / name / "before", old_source)
        for label in (name, "audit, cached")[: 1 + (name == "audit")]:
            now, found = run(commands[name], folder / name / label)
            differing = {key: (expected[key], found[key]) for key in expected if found[key] != expected[key]}
            times = f"{before.cpu_seconds:.0f} s | {now.cpu_seconds:.0f} s | {before.cpu_seconds / now.cpu_seconds:.2f}"
            memory = f"{before.megabytes:,.0f} to {now.megabytes:,.0f} MB"
            print(f"| {label} | {times} | {memory} | {differing or 'None'} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
