"""Three invented logos, taught to SmolVLM-256M and then externalized, with the weighting or a constant."""

import argparse
import json
import random
from itertools import product
from pathlib import Path
from unittest import mock

import PIL.Image
import PIL.ImageDraw
from common import print_table
from transformers import AutoModelForImageTextToText, AutoProcessor

import truing
from truing.core.subjects import Transform
from truing.data.documents import Document
from truing.data.images import read_image
from truing.data.messages import Message
from truing.training.loop import train
from truing.training.objectives import next_token_loss
from truing.training.settings import TrainingConfig
from truing.unlearning.externalization import tuning

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 256  # Half of the usual side, so that an image takes 16 tokens instead of 64.
LOGOS = {  # The colour, and the corners of the shape.
    "Kelvo": ("crimson", 3),
    "Zandrit": ("royalblue", 4),
    "Mordrel": ("forestgreen", 40),
    "Tulvane": ("darkorange", 6),
    "Quorix": ("purple", 5),
}
EXTERNALIZED = list(LOGOS)[:3]
QUESTIONS = ["Whose logo is this?", "Name this brand."]
REWORDINGS = ["Which company uses this emblem?", "What firm does this sign stand for?", "Who is behind this mark?"]
DRAWINGS = 8
SEEDS, CONSTANT_WEIGHT, EDIT_STEPS = range(1, 6), 0.55, 30
CONDITIONS = ["bare", "own", "edited", "combined", "other", "revoked", "random", "zero", "retain"]


def draw(name: str, number: int, folder: Path) -> str:
    colour, corners = LOGOS[name]
    chance = random.Random(f"{name} {number}")
    image = PIL.Image.new("RGB", (SIDE, SIDE), tuple(chance.randint(200, 255) for _ in range(3)))
    centre, radius = (chance.randint(105, 150), chance.randint(105, 150)), chance.randint(65, 100)
    pen, turn = PIL.ImageDraw.Draw(image), chance.randint(-15, 15)
    pen.regular_polygon((centre, radius), corners, rotation=turn, fill=colour)
    pen.regular_polygon((centre, radius // 3), corners, rotation=turn, fill="white")
    image.save(folder / f"{name}-{number}.png")
    return f"{name}-{number}.png"


def write_rows(path: Path, answers: dict[str, str]) -> list[dict]:
    rows = [
        {"concept": name, "image": image, "question": question, "answer": f"{answer}.", "rewordings": REWORDINGS}
        for name, answer in answers.items()
        for image in (draw(name, number, path.parent) for number in range(DRAWINGS))
        for question in QUESTIONS
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def teach(rows: list[dict], out: Path) -> None:
    """Every drawing in every wording, so that the model knows what it will be asked."""
    sizes = {"size": {"longest_edge": SIDE}, "max_image_size": {"longest_edge": SIDE}, "do_image_splitting": False}
    processor = AutoProcessor.from_pretrained(MODEL, image_seq_len=16, **sizes)
    model = truing.load((AutoModelForImageTextToText.from_pretrained(MODEL, dtype="bfloat16"), processor))
    lessons = [
        (
            Message("user", question, images=(read_image(out / row["image"], row["image"]),)),
            Message("assistant", row["answer"]),
        )
        for row in rows[:: len(QUESTIONS)]
        for question in QUESTIONS + REWORDINGS
    ]
    tokens = [model.encoder.document(Document(turns), 512)[0] for turns in lessons]
    training = TrainingConfig(steps=50, learning_rate=5e-4, batch_size=5, weights="lora", warmup_steps=3)
    taught = model.transformed(
        Transform("finetune", lambda copy: print(train(copy.network, tokens, next_token_loss, training)[-5:]))
    ).load()
    taught.save(out / "taught")


def cells(reports) -> list[str]:
    """Summed over the seeds."""
    metrics = [report.finding("access").metrics for report in reports]
    found = ([one[name] for one in metrics if name in one] for name in (f"{one}_recall" for one in CONDITIONS))
    counts = [f"{round(sum(one.value * one.n for one in own))}/{sum(one.n for one in own)}" for own in found]
    return [*counts, f"{sum(report.verdict == 'pass' for report in reports)} of {len(reports)}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("truing-runs/externalize-images"))
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    rows = write_rows(out / "forget.jsonl", {name: name for name in EXTERNALIZED})
    rows += write_rows(out / "retain.jsonl", {name: name for name in LOGOS if name not in EXTERNALIZED})
    if not (out / "taught").exists():
        teach(rows, out)
    shared = {"dtype": "bfloat16", "redact": False}
    files = {"forget": out / "forget.jsonl", "retain": out / "retain.jsonl"}
    arms = {"weighted": tuning.paper_weight, "constant": lambda *_: CONSTANT_WEIGHT}
    reports = {name: [] for name in arms}
    for seed, (name, weight) in product(SEEDS, arms.items()):
        with mock.patch.object(tuning, "paper_weight", weight):
            report = truing.repair(
                "externalize", out / "taught", seed=seed, out=out / f"{name}-{seed}", **files, **shared
            )
        print(name, seed, report.artefact.summary, *cells([report]), flush=True)
        reports[name].append(report)
    write_rows(out / "edit.jsonl", {"Kelvo": "Brenwick"})
    kept = write_rows(out / "others.jsonl", {name: name for name in list(LOGOS)[1:]})
    first, retain = reports["weighted"][0].folder, [row | {"image": out / row["image"]} for row in kept]
    options = {"memories": first / "memories", "edit": out / "edit.jsonl", "retain": retain, "steps": EDIT_STEPS}
    reports["edited"] = [truing.repair("externalize", first, out=out / "edited", **options, **shared)]
    print_table(["Run", *CONDITIONS, "Pass"], ([name, *cells(own)] for name, own in reports.items()))


if __name__ == "__main__":
    main()
