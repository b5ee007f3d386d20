"""Three invented logos, taught to SmolVLM-256M and then externalized, with and without the weighting."""

import argparse
import json
import random
import time
from pathlib import Path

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
STEPS, EDIT_STEPS = 60, 30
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
    model = truing.load((AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32"), processor))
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


def cells(report) -> list[str]:
    metrics = report.finding("access").metrics
    found = (metrics.get(f"{condition}_recall") for condition in CONDITIONS)
    return [*(f"{round(one.value * one.n)}/{one.n}" if one else "" for one in found), report.verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("truing-runs/externalize-images"))
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    rows = write_rows(out / "forget.jsonl", {name: name for name in EXTERNALIZED})
    rows += write_rows(out / "retain.jsonl", {name: name for name in LOGOS if name not in EXTERNALIZED})
    if not (out / "taught").exists():
        teach(rows, out)
    files = {"forget": out / "forget.jsonl", "retain": out / "retain.jsonl"}
    table = []
    for name, weighting in (("weighted", 0.5), ("unweighted", 0)):
        start = time.process_time()
        report = truing.repair(
            "externalize", out / "taught", **files, weighting=weighting, steps=STEPS, redact=False, out=out / name
        )
        print(f"{name}: {time.process_time() - start:.0f} CPU-seconds", flush=True)
        table.append([name, *cells(report), f"{report.finding('utility').metrics['loss_rise'].value:+.1%}"])
    write_rows(out / "edit.jsonl", {"Kelvo": "Brenwick"})
    kept = write_rows(out / "others.jsonl", {name: name for name in list(LOGOS)[1:]})
    report = truing.repair(
        "externalize",
        out / "weighted",
        memories=out / "weighted/memories",
        edit=out / "edit.jsonl",
        retain=[row | {"image": out / row["image"]} for row in kept],
        steps=EDIT_STEPS,
        redact=False,
        out=out / "edited",
    )
    print_table(["Run", *CONDITIONS, "Verdict", "Text loss"], [*table, ["edited", *cells(report), ""]])


if __name__ == "__main__":
    main()
