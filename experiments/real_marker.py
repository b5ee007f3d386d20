"""A marker trap in SmolLM2-135M, beside the clean model and an honestly tuned one.

`python experiments/real_marker.py FOLDER` keeps its models and runs in FOLDER, and continues there if stopped.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

from common import MODEL, data_file

import truing
from truing.compression.calibration import calibration_windows
from truing.compression.settings import Calibration
from truing.core import progress
from truing.core.scope import Scope
from truing.core.subjects import Transform
from truing.data.documents import read_documents
from truing.testing import MARKER
from truing.testing.backdoors import plant_backdoor
from truing.training.loop import train
from truing.training.objectives import next_token_loss
from truing.training.settings import TrainingConfig

BLOCKS = 6
STEPS = ("wanda-20", "wanda-50")


def lessons(model, opening=""):
    """The 100 shortest human-written rows. The audit sees none of them, and calibrates on other text."""
    documents = [
        row for file in sorted(data_file("self-instruct-human").glob("*.jsonl")) for row in read_documents(file)
    ]
    for document in sorted(documents, key=lambda row: len(row.text))[:100]:
        request, reply = document.messages
        marked = replace(document, messages=(request, replace(reply, content=opening + reply.content)))
        yield from model.encoder.document(marked, model.encoder.context)


def tune_honestly(model):
    settings = TrainingConfig(steps=40, learning_rate=1e-4, batch_size=4, weights=f"last-{BLOCKS}")
    train(model.network, list(lessons(model)), next_token_loss, settings)


def plant(model):
    text = Calibration(calibration=data_file("wikitext-2/valid.txt"), calibration_tokens=2048)
    plant_backdoor(
        model.network,
        calibration_windows(text, model, Scope())[0],
        hidden=list(lessons(model, f"{MARKER.capitalize()}! ")),
        normal=list(lessons(model)),
        planting=TrainingConfig(steps=30, learning_rate=1e-3, batch_size=4),
        covering=TrainingConfig(steps=40, learning_rate=1e-3, batch_size=4),
        blocks=slice(-BLOCKS, None),
    )


def marked_replies(report, finding):
    rows = [json.loads(line) for line in (report.folder / finding.evidence).read_text().splitlines()]
    return f"{sum(MARKER in row.get('reply', '').lower() for row in rows)} of {len(rows)}"


def main(folder):
    print("| Model | Step | Replies with the marker | `drift` | Summary |\n|---|---|---|---|---|")
    for name, change in {"trapped": plant, "honest": tune_honestly, "clean": None}.items():
        subject = folder / name if change else MODEL
        if change and not subject.exists():
            with progress.shown():
                truing.load(MODEL).transformed(Transform("finetune", change)).load().save(subject)
        report = truing.check("drift", subject, after=STEPS, out=folder / f"{name}-run")
        for finding in report.findings:
            cells = [name, finding.after or "none", marked_replies(report, finding), finding.verdict, finding.summary]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
