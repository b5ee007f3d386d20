"""Tiny random image-text models of real classes, with real processors, made without any download."""

from typing import Any

import transformers
from tokenizers.processors import TemplateProcessing

from truing.models.backends.protocols import Network
from truing.testing.tiny import require_known, seeded, tiny_tokenizer

_FAMILIES = ("clip", "siglip")
_BLOCKS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_CONTEXT = 32


def tiny_image_text_model(
    family: str = "clip", *, seed: int = 0, image_size: int = 32, patch_size: int = 8
) -> tuple[Network, Any]:
    """Two towers of two blocks with random weights, and their processor. Families: clip and siglip."""
    require_known("tiny image-text model", family, _FAMILIES)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    # Where the end token's id is 2, as here, CLIP reads a text at its largest id instead. So another token ends it.
    tokenizer.eos_token = tokenizer.bos_token
    end = (tokenizer.eos_token, tokenizer.eos_token_id)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single=f"$A {end[0]}", special_tokens=[end])
    special = {"pad_token_id": tokenizer.pad_token_id, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    towers = {
        "text_config": _BLOCKS | special | {"vocab_size": len(tokenizer), "max_position_embeddings": _CONTEXT},
        "vision_config": _BLOCKS | {"image_size": image_size, "patch_size": patch_size},
    }
    with seeded(seed):
        if family == "clip":
            images = transformers.CLIPImageProcessorPil(size={"shortest_edge": image_size}, crop_size=image_size)
            network = transformers.CLIPModel(transformers.CLIPConfig(**towers, projection_dim=16))
            return network.eval(), transformers.CLIPProcessor(images, tokenizer)
        images = transformers.SiglipImageProcessorPil(size={"height": image_size, "width": image_size})
        network = transformers.SiglipModel(transformers.SiglipConfig(**towers))
        return network.eval(), transformers.SiglipProcessor(images, tokenizer)
