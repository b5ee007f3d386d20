"""Rotary scaling, in the terms of transformers' `rope_parameters`, from a GGUF file and as frequencies."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from truing.models.sources.gguf import GgufFile

DEFAULT_BASE = 10_000.0
"""What llama.cpp takes for a file that states none."""
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_CONTEXT = 8192


def global_rope(config: Any) -> dict[str, Any]:
    """A configuration's own parameters. Where each type of layer has a set, those of full attention."""
    stated = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return stated.get("full_attention") or stated


def gguf_scaling(file: GgufFile) -> dict[str, Any]:
    """Empty if the file has none. llama.cpp keeps Llama 3's and Phi's in tensors, and the others in the metadata."""
    tensors, context = file.tensors, file.setting("context_length")
    trained = {"original_max_position_embeddings": file.setting("rope.scaling.original_context_length") or context}
    kind, factor = file.setting("rope.scaling.type"), file.setting("rope.scaling.factor")
    if {"rope_factors_long.weight", "rope_factors_short.weight"} <= tensors.keys():
        long, short = (tensors[f"rope_factors_{end}.weight"].rows()[0].tolist() for end in ("long", "short"))
        return _by_frequency(long, short, file.setting("rope.scaling.attn_factor") or 1.0) | trained
    if "rope_freqs.weight" in tensors:
        divisors = tensors["rope_freqs.weight"].rows()[0].tolist()
        usual: dict[str, Any] = _LLAMA3 | {
            "factor": round(max(divisors), 4),
            "original_max_position_embeddings": _LLAMA3_CONTEXT,
        }
        base = file.setting("rope.freq_base") or DEFAULT_BASE
        is_usual = usual["factor"] >= 1 and np.allclose(slowdowns(usual, base, 2 * len(divisors))[0], divisors, 1e-3)
        return usual if is_usual else _by_frequency(divisors, divisors, 1.0) | trained
    if not factor or factor == 1 or kind == "none":
        return {}
    if kind != "yarn":
        return {"rope_type": kind or "linear", "factor": factor}
    betas = {name: file.setting(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow")}
    return {"rope_type": "yarn", "factor": factor} | trained | {name: beta for name, beta in betas.items() if beta}


def slowdowns(scaling: Mapping[str, Any], base: float, width: int) -> np.ndarray:
    """By what the scaling divides each rotary frequency: one row for short sequences, and one for long ones."""
    plain = base ** -(np.arange(0, width, 2) / width)
    if (kind := scaling.get("rope_type", "default")) in ("default", "dynamic"):  # That acts beyond the context only.
        return np.ones((2, len(plain)))
    config = LlamaConfig(head_dim=width, max_position_embeddings=1 << 24)
    config.rope_parameters = {**scaling, "rope_theta": base, "partial_rotary_factor": 1.0, "truncate": True}
    scaled = (ROPE_INIT_FUNCTIONS[kind](config, seq_len=length)[0].numpy() for length in (1, 1 << 24))
    return np.stack([plain / frequencies for frequencies in scaled])


def _by_frequency(long: list[float], short: list[float], attention: float) -> dict[str, Any]:
    factors = {"long_factor": long, "short_factor": short}
    return {"rope_type": "longrope", **factors, "factor": 1.0, "attention_factor": attention}
