"""Tiny random models of the families that differ most from Llama, each with a template of its own structure."""

import copy
from typing import Any

import templates
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM

from truing.models.backends.protocols import Network
from truing.testing.tiny import FAMILIES, seeded, special_ids, tiny_tokenizer

_LLAMA = FAMILIES["llama"][1]
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GEMMA4 = {
    **_WINDOWS,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 1400,
}
_DEEPSEEK = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "moe_intermediate_size": 32,
    "num_key_value_heads": 4,
    "head_dim": 8,
}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{part}_head_dim": 16 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_GRANITE = {
    **_EXPERTS,
    "layer_types": ["mamba", "attention"],
    "shared_intermediate_size": 96,
    "mamba_n_heads": 4,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_PICTURE = {**_TOWER, "image_size": 28, "patch_size": 14}

TEXT: dict[str, tuple[str, dict[str, Any], templates.Template]] = {
    "deepseek": ("deepseek_v3", _DEEPSEEK, templates.DEEPSEEK),
    "gpt-oss": ("gpt_oss", {**_WINDOWS, **_EXPERTS}, templates.HARMONY),
    "qwen3-moe": ("qwen3_moe", {**_EXPERTS, "moe_intermediate_size": 32}, templates.QWEN3),
    "gemma4": ("gemma4_text", {**_GEMMA4, "global_head_dim": 32}, templates.GEMMA4),
    "gemma3n": ("gemma3n_text", {**_GEMMA4, "laurel_rank": 8}, templates.GEMMA4),
    "granite4": ("granitemoehybrid", _GRANITE, templates.QWEN3),
    "phi": ("phi3", {"original_max_position_embeddings": 32, "rope_parameters": _LONG_ROPE}, templates.MISTRAL),
    "qwen3.5": ("qwen3_5_text", _QWEN3_5, templates.QWEN3_5),
    "mistral3": ("mistral", {}, templates.MISTRAL),
    "gemma3": ("gemma3_text", _WINDOWS, templates.GEMMA4),
    "llama4": ("llama4_text", {**_EXPERTS, "intermediate_size": 96, "intermediate_size_mlp": 128}, templates.MISTRAL),
}
MULTIMODAL: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3.5": ("qwen3_5", {"depth": 1, "num_heads": 2, "hidden_size": 32, "out_hidden_size": 64}),
    "mistral3": ("mistral3", {**_PICTURE, "model_type": "pixtral"}),
    "gemma3": ("gemma3", _PICTURE),
    "gemma4": ("gemma4", {**_TOWER, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}),
    "llama4": ("llama4", {**_PICTURE, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}),
}
"""The class of the whole model, and the shape of its vision tower."""


def family_model(family: str, *, text_only: bool = False, **config: Any) -> tuple[Network, Any]:
    """With its vision tower, if it has one. `config` overrides the language side's configuration."""
    model_type, shape, template = TEXT[family]
    tokenizer = tokenizer_with(template)
    settings = copy.deepcopy({**_LLAMA, **shape, **special_ids(tokenizer), "vocab_size": len(tokenizer), **config})
    with seeded(0):
        text = AutoConfig.for_model(model_type, **settings)
        if text_only or family not in MULTIMODAL:
            return AutoModelForCausalLM.from_config(text).eval(), tokenizer
        whole_type, tower = copy.deepcopy(MULTIMODAL[family])
        tied = text.tie_word_embeddings
        whole = AutoConfig.for_model(whole_type, text_config=text, vision_config=tower, tie_word_embeddings=tied)
        return AutoModelForMultimodalLM.from_config(whole).eval(), tokenizer


def tokenizer_with(template: templates.Template) -> Any:
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(template.special), special_tokens=True)
    tokenizer.add_tokens(list(template.added))
    tokenizer.chat_template, tokenizer.eos_token = template.text, template.special[0]
    return tokenizer
