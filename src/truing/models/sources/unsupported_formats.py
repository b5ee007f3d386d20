"""Names of Ollama and files of MLX, which no backend can load, and what to do with each."""

import re
from collections.abc import Mapping
from typing import Any

from truing.core.errors import InputError

_WITH_TAG = re.compile(r"\w[\w.-]+(?:/\w[\w.-]*)*:\w[\w.-]*")


def refuse_ollama_name(name: str) -> None:
    """Such as `llama3.2:3b`."""
    if _WITH_TAG.fullmatch(name):
        raise InputError(
            f"There is no model at {name!r}. For one in Ollama, give http://localhost:11434/v1 with --model {name}. "
            "For a revision on the hub, write NAME@REVISION."
        )


def refuse_mlx(name: str, settings: Mapping[str, Any]) -> None:
    """`settings` are those of a config.json or an adapter_config.json."""
    if "lora_parameters" in settings and "peft_type" not in settings:
        raise InputError(
            f"{name} is an adapter of MLX, which PEFT cannot load. Merge it with "
            f"`mlx_lm.fuse --model {settings.get('model', 'BASE')} --adapter-path {name} --dequantize`, "
            "and give the folder that this writes."
        )
    stated = settings.get("quantization") or settings.get("quantization_config")
    if isinstance(stated, dict) and {"bits", "group_size"} <= stated.keys() and "quant_method" not in stated:
        raise InputError(
            f"{name} was quantised by MLX, whose weights transformers cannot read. Serve it with "
            f"`mlx_lm.server --model {name}` and give http://localhost:8080/v1 as the subject, or give the folder "
            f"that `mlx_lm.convert --hf-path {name} --dequantize` writes."
        )
