"""Names and files of llama.cpp, Ollama and MLX that transformers cannot load, and what to do with each."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truing.core.errors import InputError

_WITH_TAG = re.compile(r"(?:hf\.co/|huggingface\.co/)?(?P<repo>\w[\w.-]+(?:/\w[\w.-]*)?):(?P<tag>\w[\w.-]*)")
_QUANTIZATION = re.compile(r"(UD-)?([IT]?Q\d\w*|B?F(16|32)|MXFP4\w*)", re.IGNORECASE)
_PART = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


def serve_gguf(path: Path) -> str:
    return (
        f"Serve it with `llama-server -m {path}` and give http://localhost:8080/v1 as the subject, "
        "or give the model that it was converted from."
    )


def download_gguf(repo: str, quantization: str = "Q4_K_M") -> str:
    return f"Fetch it with `hf download {repo} --include '*{quantization}*.gguf' --local-dir .` and give its path."


def refuse_tagged_name(name: str) -> None:
    """Such as `maker/model-GGUF:Q4_K_M` or `llama3.2:3b`."""
    if not (match := _WITH_TAG.fullmatch(name)):
        return
    if "/" in match["repo"] and _QUANTIZATION.fullmatch(match["tag"]):
        fix = download_gguf(match["repo"], match["tag"].upper())
        raise InputError(f"{name} is how llama.cpp and Ollama name a GGUF file on the hub. {fix}")
    raise InputError(
        f"There is no model at {name!r}. For a model in Ollama, give http://localhost:11434/v1 with --model {name}. "
        "For a revision on the hub, write NAME@REVISION."
    )


def refuse_unreadable_gguf(path: Path) -> None:
    from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, read_gguf_metadata
    from transformers.modeling_gguf_pytorch_utils import GGUF_SUPPORTED_ARCHITECTURES

    metadata, _ = read_gguf_metadata(str(path))
    if (parts := metadata.get("split.count", 0)) > 1:
        first = path.with_name(_PART.sub("-00001", path.name))
        raise InputError(
            f"{path} is one of {parts} parts of a split GGUF file. "
            f"Join them with `llama-gguf-split --merge {first} whole.gguf`, and give that file."
        )
    architecture = str(metadata.get("general.architecture"))
    if metadata.get("general.type", "model") != "model" or architecture == "clip":
        raise InputError(f"{path} holds a projector or an adapter, and no whole model. Give the model's own file.")
    known = {re.sub("[-_]", "", name) for name in (*GGUF_SUPPORTED_ARCHITECTURES, *GGUF_CONFIG_ARCHS)}
    if re.sub("[-_]", "", architecture) not in known:
        raise InputError(f"transformers cannot read {path}, whose architecture is {architecture}. {serve_gguf(path)}")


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
