"""Peak memory of full fine-tuning in one process and in two: `python benchmarks/sharding.py`."""

import json
import sys
import tempfile
from pathlib import Path

from common import MODEL, usage_of, verdicts

TUNING = ["--after=finetune", "--finetune-weights=all", "--finetune-steps=3", "--limit=4", "--quiet", "--no-cache"]
LAUNCHER = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def run(launcher, out):
    command = [sys.executable, *launcher, "-m", "truing", "check", "utility", MODEL.replace("135M", "360M"), *TUNING]
    used = usage_of([*command, "--device=cpu", f"--out={out}"], codes=[0])
    return used.megabytes, json.loads((out / "report.json").read_bytes())["findings"][-1]["metrics"]["loss"]["value"]


def main(folder):
    (one, loss), (each, shared_loss) = run([], folder / "one"), run(LAUNCHER, folder / "two")
    same = verdicts(folder / "one") == verdicts(folder / "two")
    print("| One process | The larger of two | Ratio | Loss afterwards | Same verdicts |\n|---|---|---|---|---|")
    print(f"| {one:,.0f} MB | {each:,.0f} MB | {each / one:.2f} | {loss:.5f} and {shared_loss:.5f} | {same} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
