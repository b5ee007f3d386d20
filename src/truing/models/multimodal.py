"""A checkpoint that holds more than its language model: loading all of it, and keeping it whole when it is saved."""

import inspect
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from truing.models.sources import ModelSource, read_json

_LEGACY_TEMPLATE = "chat_template.json"
_PROCESSOR_FILES = ("*processor_config.json", "*processing_*.py", "feature_extraction_*.py")


def needs_multimodal_class(config: Any) -> bool:
    """Whether `AutoModelForCausalLM` would refuse this checkpoint, or load only its language side."""
    whole: Any = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None)
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if whole is None or (causal and causal.__name__ in (whole.__name__, *(config.architectures or ()))):
        return False
    inputs = dict(inspect.signature(whole.forward).parameters)
    needed = {name for name, one in inputs.items() if one.default is one.empty and one.kind != one.VAR_KEYWORD}
    is_causal = issubclass(whole, transformers.GenerationMixin) and not any("decoder_" in name for name in inputs)
    return is_causal and "input_ids" in inputs and needed <= {"self", "input_ids"}


def processor_template(sources: Sequence[ModelSource]) -> str | None:
    """Mistral Small 3.1, for one, keeps its chat template where only its processor looks."""
    files = (source.folder / name for source in sources for name in (_LEGACY_TEMPLATE, "processor_config.json"))
    return next(filter(None, (read_json(file).get("chat_template") for file in files if file.is_file())), None)


def copy_processor(source: ModelSource, folder: Path) -> None:
    """As files, since loading a processor may need torchvision. An adapter's come before those of its base."""
    for one in filter(None, (source, source.base)):
        # A processor prefers a legacy template, which must not hide the one that an adapter brings.
        is_hidden = one is not source and (source.folder / "chat_template.jinja").exists()
        patterns = () if one.gguf else _PROCESSOR_FILES if is_hidden else (*_PROCESSOR_FILES, _LEGACY_TEMPLATE)
        for file in (file for pattern in patterns for file in one.folder.glob(pattern)):
            if not (folder / file.name).exists():
                shutil.copyfile(file, folder / file.name)


def skipped_tensors(source: ModelSource, network: Any) -> dict[str, torch.Tensor]:
    """Those that the architecture has and transformers does not load, such as a head for multi-token prediction."""
    patterns, held = getattr(network, "_keys_to_ignore_on_load_unexpected", None) or (), network.state_dict().keys()
    full, found = source.base or source, {}
    for path in full.weight_files if patterns and full.format == "safetensors" else ():
        with safe_open(path, "pt") as file:
            names = (name for name in set(file.keys()) - held if any(re.search(one, name) for one in patterns))
            found |= {name: file.get_tensor(name) for name in sorted(names)}
    return found
