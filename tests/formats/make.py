"""Makes the stored files that every later version must open: python tests/formats/make.py NAME...

A stored folder is never made again. A new loader, or a new version of a format, gets a new one beside the others.
Each has a function here that makes it, and one in uses.py whose result is recorded in behavior.json.
"""

import contextlib
import json
import os
import re
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import torch
from sklearn.datasets import make_classification

import truing
from truing.data.samples.shapes import shapes_policy
from truing.testing import ScriptedModel, tiny_image_text_model, tiny_model, tiny_pipeline, warehouses
from truing.testing.concepts import rows_about
from truing.testing.gratings import write_study
from truing.testing.preference_model import drink_pairs, drink_teacher
from truing.testing.refusal_model import ANSWER, requests_about, tiny_refusal_model

HERE = Path(__file__).resolve().parent
STORED = HERE / "stored"
USES = runpy.run_path(str(HERE / "uses.py"))
NARROW = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = "A wheel runs true when its spokes pull evenly.\n\nTighten one, and the rim moves towards it.\n"
CONFIG = """format = 1
after = ["int4"]
seed = 3

[checks.utility]
text = "text.txt"

[checks.utility.limits]
loss_rise = { max = 0.08 }
"""


def repair(name, subject, out, **options):
    """Keeps what `truing.load` reads."""
    truing.repair(name, subject, out=out, quiet=True, **options)
    for path in Path(out).iterdir():
        if path.name in ("evidence", "images", "run.json", "report.json", "report.html", ".lock"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def save(parts, folder):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def imbalanced_table():
    cells, classes = make_classification(200, 2, n_redundant=0, weights=[0.8], random_state=0)
    table = pd.DataFrame(cells.round(2), columns=["x", "y"]).assign(outcome=np.array(["well", "ill"])[classes])
    table.to_csv("table.csv", index=False)
    return "table.csv"


def model(out):
    network, tokenizer = tiny_model(**NARROW, num_key_value_heads=1, head_dim=4, tie_word_embeddings=True)
    rows = {"forget": rows_about("Ada"), "retain": rows_about("Dov"), "text": ["The wheel ran straight."]}
    chats = [
        [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        for row in rows["forget"] + rows["retain"]
    ]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_dict=True, return_tensors="pt")
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(300):  # Only what a model knows can be externalized.
        optimizer.zero_grad()
        network(**batch, labels=batch["input_ids"]).loss.backward()
        optimizer.step()
    original = save((network, tokenizer), "original")
    repair("externalize", original, out, **rows, steps=2, limit=1, memory_tokens=2)


def memories(out):
    edit = rows_about(Ada=("Oslo", "violin"))
    repair("externalize", "model", out, memories="model/memories", edit=edit, steps=2, limit=1)


def packed(out):
    """Keeps the packed folder alone, as one would ship it."""
    sizes = {"tile_rows": 4, "calibration_tokens": 256, "limit": 1, "reply_tokens": 4}
    repair("prune", "model", "pruned", method="flexhinm", **sizes)
    Path("pruned/packed").rename(out)


def config(out):
    Path(out).mkdir()
    Path(out, "truing.toml").write_text(CONFIG)
    Path(out, "text.txt").write_text(TEXT)


def check_run(out):
    truing.check("utility", "model", config="config/truing.toml", out=out, quiet=True)


def repair_run(out):
    truing.repair("rebalance", imbalanced_table(), label="outcome", limit=20, out=out, quiet=True)


def class_weights(out):
    repair("rebalance", imbalanced_table(), out, label="outcome")


def table(out):
    span = {"min": -4, "max": 4, "decimals": 1}
    bounds = {"confirmed": True, "columns": {"x": span, "y": span, "outcome": {"categories": ["ill", "well"]}}}
    repair("rebalance", imbalanced_table(), out, label="outcome", method="dp", epsilon=5, bounds=bounds)


def training_rows(out):
    rows = [{"instruction": prompt, "output": ANSWER} for prompt in requests_about("music")[:6]]
    options = {"policy": {"decline": requests_about("chess")}, "limit": 4, "finetune_weights": "all"}
    refusal_model = save(tiny_refusal_model(), "abstainer")
    repair("screen-data", refusal_model, out, data=rows, probes=2, finetune_steps=1, reply_tokens=8, **options)


def chains(out):
    teacher = ScriptedModel(drink_teacher)
    repair("personalize", "model", out, data=drink_pairs()[21:23], stages="chains", chain_steps=2, teacher=teacher)


def low_pass(out):
    """With its model inside, which is also the guard's encoder."""
    network, processor = tiny_image_text_model()
    for tower in (network.config.text_config, network.config.vision_config):
        tower.update(NARROW)
    torch.manual_seed(0)
    encoder = save((type(network)(network.config), processor), "encoder")
    repair("low-pass", encoder, out, sigma=20, limit=16, **write_study(Path(), objects=1))
    Path(encoder).rename(Path(out, encoder))
    rewrite(Path(out, "recipe.json"), str(Path(encoder).resolve()), f"./{encoder}")


def image_guard(out):
    options = {"policy": shapes_policy(1, 2), "encoder": "low-pass/encoder", "false_alarms": 0.5, "reply_tokens": 4}
    repair("guard-images", USES["save_onlooker"](), out, **options)


def sampler(out):
    PIL.Image.fromarray(np.arange(64).reshape(8, 8) % 8 < 2).save("left.png")
    options = {"scorer": "low-pass/encoder", "limit": 2, "sampling_steps": 2, "images_per_prompt": 1}
    repair("async-sampler", save([tiny_pipeline()], "pipeline"), out, mask_image="left.png", **options)


def mixture(out):
    """Of a process that is given in Python, since the archive would hold the path of a file."""
    repair("fair-policy", warehouses(sites=3, stakeholders=3), out)


def rewrite(file, old, new):
    file.write_text(file.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


def store(name):
    if (STORED / name).exists():
        sys.exit(f"{name} is stored already, and must stay as it is.")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(STORED, folder, dirs_exist_ok=True)
        globals()[name.replace("-", "_")](name)
        for file in Path(name).rglob("*.json"):  # Models are named relative to the file, so that the folders can move.
            rewrite(file, str(Path.cwd()), os.path.relpath(Path.cwd(), file.parent))
            if found := re.search(r'"/\w+/[^"]*', file.read_text(encoding="utf-8")):
                sys.exit(f"{file} holds the path {found[0]}.")
        shutil.copytree(name, STORED / name, ignore=shutil.ignore_patterns(".lock", "report.html"))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(STORED, folder, dirs_exist_ok=True)
        behavior = USES[name.replace("-", "_")](name)
    record = HERE / "behavior.json"
    recorded = json.loads(record.read_bytes()) if record.exists() else {}
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in (recorded | {name: behavior}).items())
    record.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    for name in sys.argv[1:]:
        store(name)
