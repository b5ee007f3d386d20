"""A synthetic shape-texture cue-conflict study, with simulated observers and a texture-biased model.

A class's shape is a coarse grating, and its texture a fine one. In a hard image another shape is the stronger.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from truing.models.backends.protocols import Network
from truing.models.backends.transformers.logging import quietly
from truing.vision.likeness.benchmark import CLASSES, CONFLICT

_SIDE = 96
_SHAPES = [(down, across) for down in range(1, 5) for across in range(1, 5)]
_TEXTURES = [(down + 36, across + 36) for down, across in _SHAPES]
_HARD_SHARE, _LAPSE_RATE = 0.25, 0.05


def _gratings(frequencies: list[tuple[int, int]]) -> np.ndarray:
    turns = 2 * np.pi * (np.arange(_SIDE) + 0.5) / _SIDE
    return np.array([np.outer(np.cos(down * turns), np.cos(across * turns)) for down, across in frequencies])


def texture_model(texture_weight: float = 1.0) -> nn.Sequential:
    """Give it with `classes=CLASSES`. With a weight of 0 it goes by shape. What it cannot make out is an airplane."""
    layer = nn.Linear(3 * _SIDE**2, len(CLASSES))
    patterns = torch.tensor(_gratings(_SHAPES) + texture_weight * _gratings(_TEXTURES)).float()
    layer.weight.data = patterns[:, None].expand(-1, 3, -1, -1).flatten(1) * 40 / _SIDE**2
    layer.bias.data = 0.2 * torch.eye(len(CLASSES))[0]
    return nn.Sequential(nn.Flatten(), layer).eval()


def texture_classifier() -> tuple[Network, Any]:
    """`texture_model` in a class of transformers, so that it can be saved: one patch, and no blocks."""
    size, layer = len(CLASSES), texture_model(texture_weight=2.0)[1]
    shape = {"image_size": _SIDE, "patch_size": _SIDE, "hidden_size": size, "num_hidden_layers": 0}
    with quietly():
        config = transformers.IJepaConfig(**shape, num_attention_heads=1, id2label=dict(enumerate(CLASSES)))
        network = transformers.IJepaForImageClassification(config)
    embeddings = network.ijepa.embeddings
    patch = embeddings.patch_embeddings.projection
    patch.load_state_dict({"weight": layer.get_parameter("weight").view_as(patch.weight), "bias": layer.bias})
    nn.init.zeros_(embeddings.position_embeddings)
    nn.init.eye_(network.classifier.weight)
    return network.eval(), transformers.ViTImageProcessorPil(size={"height": _SIDE, "width": _SIDE}, do_normalize=False)


def write_study(folder: Path, *, objects: int = 4, people: int = 3, seed: int = 0) -> dict[str, Path]:
    """Shows so many `objects` of each class under two textures. Returns the options `images` and `humans`."""
    from PIL import Image

    rng, shapes, textures = np.random.default_rng(seed), _gratings(_SHAPES), _gratings(_TEXTURES)
    places = {"images": folder / "stimuli", "humans": folder / "raw-data"}
    trials: list[list[str]] = [[] for _ in range(people)]
    for shape, number, turn in np.ndindex(len(CLASSES), objects, 2):
        rival, texture = (shape + rng.integers(1, len(CLASSES), 2)) % len(CLASSES)
        is_hard = rng.random() < _HARD_SHARE
        pixels = 0.5 + 0.1 * shapes[shape] + 0.2 * is_hard * shapes[rival] + rng.uniform(0.08, 0.2) * textures[texture]
        name = f"{CLASSES[shape]}{number + 1}-{CLASSES[texture]}{turn + 1}.png"
        (home := places["images"] / CONFLICT / CLASSES[shape]).mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * pixels).round().astype(np.uint8)).save(home / name, compress_level=1)
        for person, own in enumerate(trials, start=1):
            answer = "na" if rng.random() < _LAPSE_RATE else CLASSES[rival if is_hard else shape]
            shown = f"{len(own) + 1:04}_s5n_s{person:02}_0_{CLASSES[shape]}_00_{name}"
            own.append(f"subject-{person:02},1,{len(own) + 1},0.8,{answer},{CLASSES[shape]},0,{shown}\n")
    (home := places["humans"] / CONFLICT).mkdir(parents=True, exist_ok=True)
    header = "subj,session,trial,rt,object_response,category,condition,imagename\n"
    for person, own in enumerate(trials, start=1):
        (home / f"{CONFLICT}_subject-{person:02}_session_1.csv").write_text(header + "".join(own), encoding="utf-8")
    return places
