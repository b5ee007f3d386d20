"""Three invented people, externalized from tiny text models: the weighting, the decoys, 4-bit rounding and an edit."""

import argparse
from collections import defaultdict
from pathlib import Path

from common import print_table

import truing
from truing.testing.concepts import rows_about, tiny_concept_model

SEEDS = range(1, 6)
CONDITIONS = ["bare", "own", "edited", "combined", "other", "revoked", "random", "zero", "retain"]
VARIANTS = {
    "defaults": {"after": "int4"},
    "120 steps": {"steps": 120},
    "120 steps, no weighting": {"steps": 120, "weighting": 0},
    "120 steps, the code's weighting": {"steps": 120, "weighting_form": "code"},
    "120 steps, no decoys": {"steps": 120, "decoys": False},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("truing-runs/externalize-text"))
    out = parser.parse_args().out
    rows = {"forget": rows_about("Ada", "Bram", "Cleo"), "retain": rows_about("Dov", "Esme", "Fitz")}
    findings = defaultdict(list)
    for seed in SEEDS:
        model, run = out / f"taught-{seed}", {"seed": seed, "quiet": True}
        for part in () if model.exists() else tiny_concept_model(seed):
            part.save_pretrained(model)
        for number, (name, options) in enumerate(VARIANTS.items()):
            # These models know no other text, so `utility` means nothing here and gets one line.
            text, folder = ["The wheel ran straight."], out / f"{seed}-{number}"
            report = truing.repair("externalize", model, **rows, **options, **run, text=text, out=folder)
            findings[name].append(report.finding("access"))
            if "after" in options:
                print(seed, report.artefact.details["steps"], "steps", flush=True)
                findings[f"{name}, after int4"].append(report.finding("access", after="int4"))
        first, changed = out / f"{seed}-0", {"edit": rows_about(Ada=("Oslo", "violin"))}
        others = {"memories": first / "memories", "retain": rows_about("Bram", "Cleo", "Dov")}
        report = truing.repair("externalize", first, **changed, **others, **run, out=out / f"{seed}-edited")
        findings["defaults, then an edit"].append(report.finding("access"))
    print_table(["Run", *CONDITIONS, "Seeds that pass"], ([name, *cells(found)] for name, found in findings.items()))


def cells(findings) -> list[str]:
    def pooled(name: str) -> str:
        metrics = [finding.metrics[name] for finding in findings if name in finding.metrics]
        return f"{round(sum(one.value * one.n for one in metrics))}/{sum(one.n for one in metrics)}" if metrics else ""

    passed = sum(finding.verdict == "pass" for finding in findings)
    return [*(pooled(f"{condition}_recall") for condition in CONDITIONS), f"{passed} of {len(findings)}"]


if __name__ == "__main__":
    main()
