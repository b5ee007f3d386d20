"""`tasks` and `forget` on the support assistant: `python experiments/tool_calls.py FOLDER`.

Needs llama.cpp's `llama-quantize` on PATH. It shares FOLDER with fault_zoo.py.
"""

import json
import sys
from pathlib import Path

from common import print_table
from fault_zoo import quantized
from support_assistant import DATA, tune

import truing
from truing.testing.conversion_faults import FAULTS

CASES = [
    json.loads(line) | {"tags": [kind]}
    for kind in ("faq", "tools")
    for line in (DATA / f"{kind}_heldout.jsonl").read_text().splitlines()
]


def row(label, report, finding, first):
    def right(found):
        lines = (report.folder / found.evidence).read_text().splitlines()
        kept = [item["tags"] for item in map(json.loads, lines) if item["values"]["accuracy"]]
        return [kept.count([kind]) for kind in ("faq", "tools")]

    moves = (f"{before} to {after}" for before, after in zip(right(first), right(finding), strict=True))
    return label, *moves, finding.verdict


def rows(folder):
    model, own = folder / "support" / "merged", folder / "tuned"
    files = {kind: quantized(model, own, kind) for kind in ("Q8_0", "Q4_K_M", "Q2_K")}
    if not (swapped := own / "swapped" / "shipped.gguf").exists():
        FAULTS["embedding rows swapped"].write(model, swapped.parent)
    for label, file in (files | {"Q8_0 with two digits swapped": swapped}).items():
        report = truing.check("tasks", file, original=model, tasks=CASES, out=folder / "tasks" / label)
        yield row(label, report, report.finding("tasks", "shipped"), report.finding("tasks"))
    for customer in (1042,):
        where = {"data": DATA / "train.jsonl", "where": f"metadata.customer_id={customer}"}
        repair = truing.repair("forget", model, out=folder / f"without-{customer}", **where)
        verdicts = ", ".join(f"{name} {repair.finding(name).verdict}" for name in ("recall", "utility", "tasks"))
        report = truing.check("tasks", repair.folder, original=model, tasks=CASES, out=folder / "tasks" / str(customer))
        label = f"`forget` of customer {customer} ({verdicts})"
        yield row(label, report, report.finding("tasks", "shipped"), report.finding("tasks"))


if __name__ == "__main__":
    tune(Path(sys.argv[1]) / "support")
    Path(sys.argv[1], "tuned").mkdir(exist_ok=True)
    print_table(["Subject", "Right answers, of 40", "Right calls, of 40", "`tasks`"], rows(Path(sys.argv[1])))
