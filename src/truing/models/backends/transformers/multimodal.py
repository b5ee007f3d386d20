"""Checkpoints that hold more than a language model, such as a vision tower."""

import inspect
from collections.abc import Sequence
from typing import Any

import transformers

from truing.models.sources.files import ModelSource, read_json

LEGACY_TEMPLATE = "chat_template.json"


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
    files = (source.folder / name for source in sources for name in (LEGACY_TEMPLATE, "processor_config.json"))
    return next(filter(None, (read_json(file).get("chat_template") for file in files if file.is_file())), None)
