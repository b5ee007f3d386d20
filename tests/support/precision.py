"""A model as most are stored: in 16 bits. One that is stored in float32 is also trained in it."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def stored_in(dtype, folder, copy):
    copy = Path(shutil.copytree(folder, copy))
    weights, config = load_file(Path(folder, "model.safetensors")), json.loads((copy / "config.json").read_bytes())
    cast = {name: one.to(getattr(torch, dtype)) if one.is_floating_point() else one for name, one in weights.items()}
    save_file(cast, copy / "model.safetensors", {"format": "pt"})
    (copy / "config.json").write_text(json.dumps(config | {"dtype": dtype}))
    return copy
