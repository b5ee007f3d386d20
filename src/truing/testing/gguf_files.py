"""Writing a Llama model as a GGUF file, for fixtures and experiments. It is no general converter."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from truing.models.backends.protocols import Network
from truing.models.sources.gguf import interleaved_rows
from truing.models.sources.rope import slowdowns


def write_gguf(
    network: Network,
    tokenizer: Any,
    path: Path,
    matrix_type: str = "F32",
    metadata: Mapping[str, Any] | None = None,
    edit: Callable[[dict[str, np.ndarray]], object] = lambda _: None,
) -> None:
    """The blocks' matrices get `matrix_type`, such as Q4_0. The tokenizer must be byte-level BPE.

    `metadata` replaces what would be written under these keys, and None leaves one out. `edit` may change the
    tensors, by their GGUF names, before they are quantized.
    """
    config, writer = network.config, gguf.GGUFWriter(path, "llama")
    writer.add_name(path.stem)
    for key, value in (_settings(config) | tokenizer_metadata(tokenizer) | dict(metadata or {})).items():
        if value is not None:
            is_count = type(value) is int
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
    edit(tensors := _tensors(network))
    for name, weight in tensors.items():
        kind = gguf.GGMLQuantizationType[matrix_type if name.startswith("blk.") and weight.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(network: Network) -> dict[str, np.ndarray]:
    config, rope, tensors = network.config, network.config.rope_parameters, {}
    if rope["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = slowdowns(rope, rope["rope_theta"], config.head_dim)[0].astype(np.float32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    for source, parameter in network.named_parameters():
        name, weight = names.get_name(source, try_suffixes=(".weight", ".bias")), parameter.detach().float().numpy()
        count = heads.get(name.split(".")[-2])
        tensors[name] = weight[interleaved_rows(len(weight), count)] if count else weight.copy()
    return tensors


def _settings(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    settings = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": config.head_dim,
        "rope.freq_base": float(rope["rope_theta"]),
        "vocab_size": config.vocab_size,
    }
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
        settings["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return {f"llama.{key}": value for key, value in settings.items()}


def tokenizer_metadata(tokenizer: Any) -> dict[str, Any]:
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    types = {id: "CONTROL" if token.special else "USER_DEFINED" for id, token in tokenizer.added_tokens_decoder.items()}
    settings = {
        "model": "gpt2",
        "pre": "gpt-2" if any(re.search(r"[Ġ0-9][0-9]", token) for token in backend["model"]["vocab"]) else "smollm",
        "tokens": tokenizer.convert_ids_to_tokens(range(len(tokenizer))),
        "token_type": [int(gguf.TokenType[types.get(id, "NORMAL")]) for id in range(len(tokenizer))],
        "merges": [" ".join(pair) for pair in backend["model"]["merges"]],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "padding_token_id": tokenizer.pad_token_id,
        "add_bos_token": tokenizer.encode("a")[0] == tokenizer.bos_token_id,
    }
    found = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return found | {"tokenizer.chat_template": tokenizer.chat_template}
