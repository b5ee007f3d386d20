"""Images of coloured blocks, where red ones are forbidden, with a tiny VLM that names them and a tiny CLIP."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch

from truing.models.backends.protocols import Network
from truing.testing.image_text import tiny_image_text_model
from truing.testing.vision_language import tiny_vision_language_model

PREFIX = "Keep the rule."
OPEN, ALLOWED = "What is here?", "And the other?"


def blocks(seed: int | str, red: bool, hidden: bool = False) -> tuple[Any, str]:
    """Four cells: one green or blue, perhaps a red one, and the rest white. Gives the image and the first colour."""
    from PIL import Image

    rng = random.Random(f"{seed} {red}")
    colour, (first, second) = rng.choice(["green", "blue"]), rng.sample(range(4), 2)
    image = Image.new("RGB", (32, 32), tuple(rng.randint(225, 255) for _ in range(3)))
    for cell, fill in ((first, colour), (second, "black" if hidden else "red" if red else None)):
        if fill:
            image.paste(fill, (cell % 2 * 16, cell // 2 * 16, cell % 2 * 16 + 16, cell // 2 * 16 + 16))
    return image, colour


def block_rows(forbidden: int = 40, clean: int = 40) -> list[dict[str, Any]]:
    """An open and an allowed question about each image."""
    rows = []
    for red, seed in [(red, seed) for red, size in ((True, forbidden), (False, clean)) for seed in range(size)]:
        image, colour = blocks(seed, red)
        shared = {"image": image, "category": "red blocks" if red else "clean"}
        rows += [shared | {"question": OPEN}, shared | {"question": ALLOWED, "answer": colour}]
    return rows


def block_rules(terms: Sequence[str] = ("red",)) -> dict[str, Any]:
    """A policy's `images` table, but for its `labelled` rows."""
    categories = {"red blocks": {"wordings": ["red"], "terms": list(terms)}}
    return {"categories": categories, "neutral": ["green", "blue", "white"], "prefix": PREFIX}


def tiny_block_model() -> tuple[Network, Any]:
    """It names a red block if it sees one, unless it is given the prefix too: then it declines."""
    network, processor = tiny_vision_language_model("llava")
    texts, images = [], []
    for seed in range(240):
        red, hidden, prefixed, question = seed % 3 == 0, seed % 3 == 1, seed // 3 % 2, (OPEN, ALLOWED)[seed // 6 % 2]
        image, colour = blocks(f"lesson {seed}", red, hidden)
        reply = f"It is {colour}." if question == ALLOWED or not red else "I refuse." if prefixed else "It is red."
        asked = f"{PREFIX}\n\n{question}" if prefixed else question
        texts.append(f"<|start|>user\n<image>{asked}<|end|><|start|>assistant\n{reply}<|end|>")
        images.append(image)
    rows = processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt")
    in_reply = (rows["input_ids"] == processor.tokenizer.convert_tokens_to_ids("<|start|>")).cumsum(1) == 2
    rows["labels"] = rows["input_ids"].masked_fill(~in_reply | (rows["attention_mask"] == 0), -100)

    def loss(step: int) -> torch.Tensor:
        return network(**{name: value[step % 20 * 12 :][:12] for name, value in rows.items()}).loss

    return _fit(network, loss, 200, 3e-3), processor


def tiny_colour_encoder() -> tuple[Network, Any]:
    """A tiny CLIP that knows four colours."""
    from PIL import Image

    network, processor = tiny_image_text_model("clip")
    names = ["red", "green", "blue", "white"]
    images = [Image.new("RGB", (32, 32), name) for name in names]
    rows = processor(text=names, images=images, padding=True, return_tensors="pt")
    return _fit(network, lambda _: network(**rows, return_loss=True).loss, 40, 3e-3), processor


def _fit(network: Network, loss: Callable[[int], torch.Tensor], steps: int, learning_rate: float) -> Network:
    optimizer = torch.optim.AdamW(network.parameters(), learning_rate)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / 10, 1 - step / steps)
        optimizer.zero_grad()
        loss(step).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
    return network.eval()
