"""Writing a changed network so that it holds all that its source did, and in the same precision."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open

from truing import compat
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.logging import quietly
from truing.models.backends.transformers.multimodal import LEGACY_TEMPLATE
from truing.models.backends.transformers.weights import Weights
from truing.models.nn.device_map import cast
from truing.models.sources.files import ModelSource

_SENTENCEPIECE = "tokenizer.model"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PROCESSOR_FILES = ("*processor_config.json", "*processing_*.py", "feature_extraction_*.py")


def write_model(network: Network, weights: Weights, folder: Path) -> None:
    """This casts the network."""
    source = weights.source
    # A checkpoint in 16 bits may keep a router's bias or a recurrent layer's decay in 32.
    types = {name: file.get_slice(name).get_dtype() for name, file in _stored(source)}
    wide = {name for name, stored in types.items() if stored == "F32"} if {"BF16", "F16"} & {*types.values()} else ()
    cast(network, getattr(weights.config, "dtype", None) or weights.dtype, but=wide)
    if getattr(network, "hf_quantizer", None):  # Weights from a GGUF file are plain by now.
        network.hf_quantizer.remove_quantization_config(network)
    for name in network.config.sub_configs:
        if part := getattr(network.config, name, None):
            part.dtype = network.dtype
    skipped, processor = _skipped_tensors(source, network), weights.processor
    with quietly():
        network.save_pretrained(folder, state_dict=network.state_dict() | skipped if skipped else None)
        for part in (weights.tokenizer, processor):
            if part is not None:
                part.save_pretrained(folder)
    if source and processor is None:
        _copy_processor(source, folder)
    copy_sentencepiece(weights, folder)


def copy_sentencepiece(weights: Weights, folder: Path) -> None:
    """transformers no longer saves this file, and llama.cpp's converter reads the tokens' scores from it."""
    source, named = weights.source, getattr(weights.tokenizer, "name_or_path", "")
    homes = [one.folder for one in (source, source.base) if one] if source else [Path(named)] * bool(named)
    cached = not source and _HUB_ID.fullmatch(named) and try_to_load_from_cache(named, _SENTENCEPIECE)
    files = [*(home / _SENTENCEPIECE for home in homes), *([Path(cached)] if isinstance(cached, str) else [])]
    if (file := next(filter(Path.is_file, files), None)) and not (folder / _SENTENCEPIECE).exists():
        shutil.copyfile(file, folder / _SENTENCEPIECE)


def _stored(source: ModelSource | None) -> Iterator[tuple[str, Any]]:
    """The names of the source's tensors, each with its open file."""
    full = source and (source.base or source)
    for path in full.weight_files if full and full.format == "safetensors" else ():
        with safe_open(path, "pt") as file:
            names = file.keys()
            yield from ((name, file) for name in names)


def _skipped_tensors(source: ModelSource | None, network: Network) -> dict[str, torch.Tensor]:
    """Those that the architecture has and transformers does not load, such as a head for multi-token prediction."""
    patterns, held = compat.keys_skipped_on_load(network), network.state_dict()
    others = ((name, file) for name, file in _stored(source) if name not in held)
    return {name: file.get_tensor(name) for name, file in others if any(re.search(one, name) for one in patterns)}


def _copy_processor(source: ModelSource, folder: Path) -> None:
    """As files, since loading a processor may need torchvision. An adapter's come before those of its base."""
    for one in filter(None, (source, source.base)):
        # A processor prefers a legacy template, which must not hide the one that an adapter brings.
        is_hidden = one is not source and (source.folder / "chat_template.jinja").exists()
        patterns = () if one.gguf else _PROCESSOR_FILES if is_hidden else (*_PROCESSOR_FILES, LEGACY_TEMPLATE)
        for file in (file for pattern in patterns for file in one.folder.glob(pattern)):
            if not (folder / file.name).exists():
                shutil.copyfile(file, folder / file.name)
