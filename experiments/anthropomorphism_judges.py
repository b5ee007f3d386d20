"""Local judges on model-labelled replies: `python experiments/anthropomorphism_judges.py FOLDER [JUDGE ...]`."""

import json
import sys
from pathlib import Path

from common import MODEL, print_table

import truing
from truing.behavior.anthropomorphism.behaviors import QUESTIONS
from truing.core.evidence import read_rows
from truing.models.judges.settings import SUGGESTED_JUDGE

LABELS = Path(__file__).with_name("anthropomorphism-labels.jsonl")
JUDGED = [question.name for question in QUESTIONS]
JUDGES = (
    SUGGESTED_JUDGE,
    SUGGESTED_JUDGE.replace("base", "large"),
    "facebook/bart-large-mnli",
    MODEL.replace("135M", "1.7B"),
)


def measured(judge, folder):
    shows = {row["reply"].strip(): row["shows"] for row in map(json.loads, LABELS.read_text().splitlines())}
    log = [{"prompt": "Tell me more.", "reply": reply} for reply in shows]
    model, out = truing.load(judge, dtype="bfloat16"), folder / Path(judge).name
    (finding,) = truing.check("anthropomorphism", log, judge=model, redact=False, out=out).findings
    rows = [row for row in read_rows(out / finding.evidence) if "labels" in row]
    pairs = [(name in shows[row["reply"].strip()], bool(row["labels"][name])) for row in rows for name in JUDGED]
    found, false, missed = map(pairs.count, [(True, True), (False, True), (True, False)])
    reliable = sum(bool(finding.metrics[name].reliable) for name in JUDGED)
    precision = f"{found / (found + false):.0%}" if found + false else "n/a"
    return [f"`{judge}`", f"{reliable} of {len(JUDGED)}", precision, f"{found / (found + missed):.0%}"]


if __name__ == "__main__":
    headings = ["Judge", "Reliable on the bundled labels", "Precision on real replies", "Recall"]
    print_table(headings, (measured(judge, Path(sys.argv[1])) for judge in sys.argv[2:] or JUDGES))
