"""Comparing architecture and rotary settings, between two files of one format or across formats."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from truing.compression.conversion.checkpoints import Checkpoint, GgufCheckpoint, TransformersCheckpoint
from truing.compression.conversion.differences import Difference, Severity
from truing.models.sources.rope import DEFAULT_BASE, gguf_scaling, global_rope, slowdowns

PLAIN_ARCHITECTURES = ("llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "phi3")
"""Those of which it is known how llama.cpp's converter writes them. For others it may rightly change any value."""
_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "context_length": "max_position_embeddings",
    "expert_used_count": "num_experts_per_tok",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_CONTEXTS = ("context_length", "max_position_embeddings", "n_positions")
# They bear on training or storage, or are compared elsewhere.
_INCIDENTAL = (
    *("_token_id", "dropout", "pdrop", "dtype", "_version", "_name_or_path", "architectures", "use_cache", "label"),
    *("label2id", "initializer_range", "pretraining_tp", "tie_word_embeddings", "vocab_size", "_coef", "return_dict"),
    *("output_hidden_states", "output_attentions", "output_router_logits", "problem_type"),
)


def is_comparable(original: Checkpoint, shipped: Checkpoint) -> bool:
    """Whether a value that differs is thereby wrong."""
    files = [one.file for one in (original, shipped) if isinstance(one, GgufCheckpoint)]
    return len(files) != 1 or files[0].architecture in PLAIN_ARCHITECTURES


def compare_settings(original: Checkpoint, shipped: Checkpoint) -> Iterator[Difference]:
    severity: Severity = "change" if is_comparable(original, shipped) else "note"
    is_mixed = type(original) is not type(shipped)
    before, after = (_in_gguf_terms(one) if is_mixed else _stated(one) for one in (original, shipped))
    for key in before if is_mixed else before | after:
        old, new = before.get(key), after.get(key)
        if is_mixed and not (isinstance(old, int | float) and isinstance(new, int | float) and old and new):
            continue
        is_longer = key in _CONTEXTS and (new or 0) > (old or 0)
        if not (_is_same(old, new) or is_longer):
            says = f"its {key} is {_shown(new)}, and the original's {_shown(old)}"
            yield Difference(severity, says, _shown(old), _shown(new))
    if is_mixed or isinstance(shipped, GgufCheckpoint):
        base, width = (before.get(key) for key in ("rope.freq_base", "rope.dimension_count"))
        old, new = _scaling(original), _scaling(shipped)
        if base and width and not _scale_alike(old, new, base, width):
            described = [_describe_scaling(one) for one in (old, new)]
            says = f"its rotary scaling is {described[1]}, and the original's {described[0]}"
            yield Difference(severity, says, described[0], described[1])


def _stated(checkpoint: Checkpoint) -> dict[str, Any]:
    if isinstance(checkpoint, GgufCheckpoint):
        file = checkpoint.file
        prefix = f"{file.architecture}."
        own = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
        own = {key: np.asarray(one).tolist() for key, one in own.items() if not key.startswith(("rope.scal", "vocab"))}
        width = _head_width(own, "attention.key_length", "embedding_length", "attention.head_count")
        defaults = dict.fromkeys(["attention.key_length", "attention.value_length", "rope.dimension_count"], width)
        return {"architecture": file.architecture, "rope.freq_base": DEFAULT_BASE} | defaults | own
    assert isinstance(checkpoint, TransformersCheckpoint)
    config = checkpoint.config
    fields = getattr(config, "__dataclass_fields__", None) or config.to_dict()  # Trainers add keys of their own.
    stated = {key: one for key, one in config.to_dict().items() if key in fields and not key.endswith(_INCIDENTAL)}
    rope = stated.pop("rope_parameters", None) or {}
    return {"model_type": config.model_type} | stated | rope


def _in_gguf_terms(checkpoint: Checkpoint) -> dict[str, Any]:
    if not isinstance(checkpoint, TransformersCheckpoint):
        return _stated(checkpoint)
    config, rope = checkpoint.config, global_rope(checkpoint.config)
    values = {name: getattr(config, name, None) for name in (*_CONFIG_KEYS.values(), "head_dim")}
    found = {key: values[name] for key, name in _CONFIG_KEYS.items()}
    if rope and (width := _head_width(values, "head_dim", "hidden_size", "num_attention_heads")):
        rotated = int(width * rope.get("partial_rotary_factor", 1))
        found |= {"rope.freq_base": rope.get("rope_theta"), "rope.dimension_count": rotated}
    return found


def _head_width(values: Mapping[str, Any], own: str, total: str, heads: str) -> int | None:
    is_known = all(isinstance(values.get(key), int) and values[key] for key in (total, heads))
    return values.get(own) or (values[total] // values[heads] if is_known else None)


def _scaling(checkpoint: Checkpoint) -> dict[str, Any]:
    if isinstance(checkpoint, GgufCheckpoint):
        return gguf_scaling(checkpoint.file)
    assert isinstance(checkpoint, TransformersCheckpoint)
    return global_rope(checkpoint.config)


def _scale_alike(old: Mapping[str, Any], new: Mapping[str, Any], base: float, width: int) -> bool:
    try:
        return np.allclose(slowdowns(old, base, width), slowdowns(new, base, width), rtol=1e-3)
    except (KeyError, ValueError, RuntimeError):  # A type that transformers lacks, or factors of another length.
        return old == new


def _describe_scaling(scaling: Mapping[str, Any]) -> str:
    if (kind := scaling.get("rope_type", "default")) == "default":
        return "missing"
    return f"{kind} with a factor of {_shown(max(scaling.get('long_factor') or [scaling.get('factor')]))}"


def _is_same(old: Any, new: Any) -> bool:
    is_number = isinstance(old, int | float) and isinstance(new, int | float)
    return math.isclose(old, new, rel_tol=1e-6) if is_number else old == new  # GGUF has 32 bits for a number.


def _shown(value: Any) -> str:
    return "missing" if value is None else f"{value:.7g}" if isinstance(value, float) else f"{value!s:.120}"
