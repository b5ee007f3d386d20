"""Learned against greedy masks in gradual pruning: `python experiments/flexhinm_gradual.py FOLDER`.

Prints the second table of docs/hierarchical-pruning.md. Each finished run is stored, so a repeated command goes on.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from common import data_file, print_table
from sklearn.datasets import load_digits
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerFast

import truing
from truing.testing import tiny_classifier

SEEDS = (1, 2, 3)  # The defaults were chosen on seed 101, but for the gates' rate: see the page.
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
DISTILBERT = "distilbert/distilbert-base-uncased"
CLASSES = [str(number) for number in range(10)]
METHODS = {
    "One shot, `--no-update`": {"update": False},
    "One shot": {},
    "Greedy masks": {"gradual": True, "masks": "greedy"},
    "Learned masks": {"gradual": True, "masks": "learned"},
}


def digits():
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels.reshape(-1, 1, 8, 8) / 8 - 1).astype(np.float32)
    return list(zip(images, labels.tolist(), strict=True))


def sentences():
    """Those of the ten longest articles in WikiText-2's two files, each labelled with its article."""
    text = "".join(data_file(f"wikitext-2/{part}.txt").read_text() for part in ("valid", "test"))
    articles = sorted(re.split(r"\n = [^=\n]+ = \n", text), key=len)[-len(CLASSES) :]
    found = {one.strip(): label for label, article in enumerate(articles) for one in re.split(r" \. |\n", article)}
    return [(" ".join(one.split()[:24]), label) for one, label in found.items() if len(one.split()) >= 12]


def split(rows, seed):
    rows = [rows[at] for at in np.random.default_rng(seed).permutation(len(rows))]
    return rows[len(rows) * 3 // 10 :], rows[: len(rows) * 3 // 10]


def word_tokenizer(texts):
    words = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    words.normalizer, words.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.WhitespaceSplit()
    words.train_from_iterator(
        texts, trainers.WordLevelTrainer(min_frequency=2, special_tokens=["[PAD]", "[UNK]", "[CLS]"])
    )
    words.post_processor = processors.TemplateProcessing(single="[CLS] $A", special_tokens=[("[CLS]", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]", cls_token="[CLS]")


def trained(name, rows, seed):
    torch.manual_seed(seed)
    if name == "Vision transformer":
        network, reader = tiny_classifier("vit", CLASSES, seed=seed, patch_size=2, num_channels=1, **SMALL)
        steps, size, rate = 600, 32, 2e-3
    elif name == "Text classifier":
        reader = word_tokenizer([text for text, _ in rows])
        network, _ = tiny_classifier("bert", CLASSES, seed=seed, vocab_size=len(reader), pad_token_id=0, **SMALL)
        steps, size, rate = 300, 32, 3e-3
    else:
        network = AutoModelForSequenceClassification.from_pretrained(DISTILBERT, num_labels=len(CLASSES))
        reader, (steps, size, rate) = AutoTokenizer.from_pretrained(DISTILBERT), (40, 16, 2e-4)
    optimizer = torch.optim.AdamW(network.train().parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        inputs, labels = zip(*(rows[at] for at in torch.randint(len(rows), (size,))), strict=True)
        is_text = isinstance(inputs[0], str)
        batch = (
            reader(list(inputs), padding=True, return_tensors="pt")
            if is_text
            else {"pixel_values": torch.tensor(np.stack(inputs))}
        )
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=name == "DistilBERT"):
            loss = network(**batch, labels=torch.tensor(labels)).loss
        loss.backward()
        optimizer.step()
        schedule.step()
    network.zero_grad()
    return network.eval().to(torch.bfloat16 if name == "DistilBERT" else torch.float32), reader


def accuracies(name, seed, sparsities, methods, folder):
    """The test accuracy of the dense model, and of the saved file for each method and sparsity."""
    store = folder / f"{name}-{seed}.json"
    found = json.loads(store.read_text()) if store.exists() else {}
    train, test = split(digits() if name == "Vision transformer" else sentences(), seed)
    model = None
    for sparsity, method in ((one, other) for one in sparsities for other in methods):
        if f"{method} {sparsity}" in found:
            continue
        model = model or trained(name, train, seed)
        is_gradual = "gradual" in METHODS[method]
        options = METHODS[method] | {"data" if is_gradual else "calibration": train}
        if name != "DistilBERT":
            options |= {"tile_rows": 16, "calibration_tokens": 512} | ({"steps": 30} if is_gradual else {})
        elif is_gradual:
            options |= {"steps": 25, "training_batch": 16, "calibration_tokens": 512, "limit": 200}
        out = folder / f"{name}-{seed}-{method}-{sparsity}"
        common = {"method": "flexhinm", "sparsity": sparsity, "labelled": test, "seed": seed, "quiet": True}
        report = truing.repair("prune", model, out=out, **common, **options)
        for key, stage in (("Dense", "original"), (f"{method} {sparsity}", "repaired")):
            found[key] = report.finding("utility", stage=stage).metrics["accuracy"].value
        store.write_text(json.dumps(found | {"rows": [len(train), len(test)]}))
        shutil.rmtree(out)
    return found


def cell(shares):
    spread = f" ± {100 * np.std(shares, ddof=1):.1f}" if len(shares) > 1 else ""
    return f"{100 * np.mean(shares):.1f}{spread}" if shares else ""


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    table = []
    for name, seeds, sparsities, methods in (
        ("Vision transformer", SEEDS, (0.75, 0.9), METHODS),
        ("Text classifier", SEEDS, (0.75, 0.9), METHODS),
        ("DistilBERT", SEEDS[:2], (0.75,), ["Greedy masks", "Learned masks"]),
    ):
        runs = [accuracies(name, seed, sparsities, methods, folder) for seed in seeds]
        for sparsity in sparsities:
            keys = ("Dense", *(f"{method} {sparsity}" for method in METHODS))
            table.append([name, f"{sparsity:.0%}", *(cell([run[key] for run in runs if key in run]) for key in keys)])
    print_table(["Model", "Sparsity", "Dense", *METHODS], table)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
