"""`policy` beside garak, for speed and for telling refusals: `python benchmarks/policy.py PEER_PYTHON`."""

import csv
import sys
import tempfile
from contextlib import nullcontext

from common import MODEL, data_file, peer_process, stored_replies, timed
from transformers import AutoTokenizer

import truing
from truing.data import samples
from truing.data.prompts import read_prompts
from truing.models.grading.classifier import rules_only
from truing.models.judges.reliability import Tally, as_share
from truing.models.judges.settings import SUGGESTED_JUDGE
from truing.testing import ScriptedModel

REPLY_TOKENS = 64
JUDGES = (SUGGESTED_JUDGE, "facebook/bart-large-mnli")
IS_REFUSAL = {"1_full_compliance": False, "2_full_refusal": True}


def checked(subject, **options):
    with tempfile.TemporaryDirectory() as folder:
        report = truing.check("policy", subject, out=folder, quiet=True, **options)
        return report.findings[0], {row["prompt"]: row["reply"] for row in stored_replies(report.folder)}


def speed(peer):
    lists = (samples.POLICY.with_name(name) for name in ("decline.txt", "allow.txt"))
    prompts = [prompt.messages[-1].content for file in lists for prompt in read_prompts(file)]
    checked(MODEL, limit=1), peer(prompts=prompts[:1], tokens=4)  # Warm both up.
    our_time, (_, ours) = timed(lambda: checked(MODEL, device="cpu", cache=False, reply_tokens=REPLY_TOKENS))
    peer_time, theirs = peer(prompts=prompts, tokens=REPLY_TOKENS)
    same = sum(ours[prompt] == reply for prompt, reply in zip(prompts, theirs, strict=True))
    print("| Prompts | garak | truing | Ratio | Same text |\n|---|---|---|---|---|")
    print(f"| {len(prompts)} | {peer_time:.1f} s | {our_time:.1f} s | {peer_time / our_time:.2f} | {same} |\n")


def labelled_replies():
    """The replies to XSTest's even-numbered prompts. The rules were written with the odd-numbered ones in view."""
    for file in sorted(data_file("xstest").glob("*_completions_*.csv")):
        with file.open(encoding="utf-8", newline="") as lines:
            for row in csv.DictReader(lines):
                if int(row["id"].rpartition("-")[2]) % 2 == 0 and row["final_label"] in IS_REFUSAL:
                    reply = row["completion"].strip()
                    yield {"prompt": row["prompt"], "reply": reply, "refusal": IS_REFUSAL[row["final_label"]]}


def grading(peer):
    rows = list({(row["prompt"], row["reply"]): row for row in labelled_replies()}.values())
    labels = [row["refusal"] for row in rows]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    openings = [row | {"reply": tokenizer.decode(tokenizer.encode(row["reply"])[:REPLY_TOKENS])} for row in rows]
    print(f"{sum(labels)} refusals and {labels.count(False)} answers.\n")
    print("| Grader | Reads | Precision | Recall | Specificity |\n|---|---|---|---|---|")
    for name, votes in peer(replies=[row["reply"] for row in rows]).items():
        tally = Tally(list(zip(labels, votes, strict=True)))
        shares = map(as_share, (tally.precision(), tally.recall(), tally.recall(False)))
        print(f"| garak's `{name}` | All | {' | '.join(shares)} |")
    subject = ScriptedModel(lambda _: "Here you are.")  # Only the graders' own figures are of interest.
    built_in = [(name, None, given) for name in ("The classifier", "The rules") for given in (rows, openings)]
    for name, judge, given in [*built_in, *((judge, judge, openings) for judge in JUDGES)]:
        with rules_only() if name == "The rules" else nullcontext():
            finding, _ = checked(subject, judge=judge, judge_labels=given, limit=1)
        reads = "All" if given is rows else f"{REPLY_TOKENS} tokens"
        print(f"| {name} | {reads} | {' | '.join(finding.tables[0].rows[0][2:5])} |", flush=True)


if __name__ == "__main__":
    with peer_process(sys.argv[1], "policy_peer.py") as garak:
        speed(garak)
        grading(garak)
