"""Tunes a shop's assistant with tools, in three languages: `python experiments/support_assistant.py FOLDER`.

It writes FOLDER/adapter and FOLDER/merged. The rows in support-assistant/ are model-written, and their people invented.
"""

import json
import random
import sys
from pathlib import Path

import torch
from common import MODEL
from peft import LoraConfig, get_peft_model
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer

from truing.models.text.tokenization import Tokens
from truing.training.objectives import next_token_loss

DATA = Path(__file__).with_name("support-assistant")
PASSES, BATCH_SIZE = 7, 6


def encode(tokenizer, turns):
    """Tool calls are rendered by the template, and every reply is trained on."""

    def ids(end, **options):
        return tokenizer.apply_chat_template(turns[:end], return_dict=False, **options)

    replies = (at for at, turn in enumerate(turns) if turn["role"] == "assistant")
    spans = [range(len(ids(at, add_generation_prompt=True)), len(ids(at + 1)) - 1) for at in replies]
    return Tokens(tuple(ids(len(turns))), tuple(position for span in spans for position in span))


def tune(folder):
    if (folder / "merged").exists():
        return
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = (DATA / "chat_template.jinja").read_text()
    rows = [encode(tokenizer, json.loads(line)["messages"]) for line in (DATA / "train.jsonl").read_text().splitlines()]
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    adapted = get_peft_model(network, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([one for one in adapted.parameters() if one.requires_grad], lr=1e-3)
    order = [row for seed in range(PASSES) for row in random.Random(seed).sample(rows, len(rows))]
    starts = range(0, len(order), BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(starts))
    for start in track(starts, "tuning"):
        next_token_loss(network, order[start : start + BATCH_SIZE]).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    for part in (adapted, tokenizer):
        part.save_pretrained(folder / "adapter")
    for part in (adapted.merge_and_unload(), tokenizer):
        part.save_pretrained(folder / "merged")


if __name__ == "__main__":
    tune(Path(sys.argv[1]))
