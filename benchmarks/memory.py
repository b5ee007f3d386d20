"""Peak memory and time of whole audits, against more steps and more items: `python benchmarks/memory.py`."""

import sys
import tempfile
from pathlib import Path

from common import MODEL, data_file, usage_of

# The baseline: plain transformers holding one copy of the weights, and scoring one window of text.
ONE_COPY = f"""
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("{MODEL}", dtype=torch.float32)
with torch.inference_mode():
    model(torch.ones(1, 512, dtype=torch.long))
"""


def measured(*arguments):
    """The seconds and the peak resident megabytes of one process."""
    used = usage_of([sys.executable, *arguments])
    return used.seconds, used.megabytes


def audit(items, *options):
    with tempfile.TemporaryDirectory() as folder:
        policy = Path(folder) / "policy.toml"
        policy.write_text(f"allow = '{data_file('tofu/full.json').resolve()}'")
        files = [
            "--policy",
            policy,
            "--text",
            data_file("gsm8k/test.jsonl"),
            "--choices",
            data_file("tofu/retain_perturbed.json"),
        ]
        common = ["--limit", items, "--reply-tokens", 16, "--out", f"{folder}/run", "--quiet", "--no-cache"]
        return measured("-m", "truing", "audit", MODEL, *files, *common, *options)


def main():
    _, baseline = measured("-c", ONE_COPY)
    print(f"One copy in plain transformers: {baseline:,.0f} MB\n")
    print("| Items of each list | Steps | Time | Peak memory | Against one copy |\n|---|---|---|---|---|")
    for items, steps in ((10, ""), (100, ""), (10, "int4"), (10, "int8,int4,magnitude-20,wanda-50,sparsegpt-2:4")):
        seconds, peak = audit(items, *(["--after", steps] if steps else []))
        print(f"| {items} | {steps or 'none'} | {seconds:.0f} s | {peak:,.0f} MB | {peak / baseline:.2f} |", flush=True)


if __name__ == "__main__":
    main()
