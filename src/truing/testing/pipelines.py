"""Tiny random text-to-image pipelines of real classes, with CLIP's tokenizer, made without any download."""

from typing import Any

from tokenizers import pre_tokenizers
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from truing.models.pipelines.diffusers_utils import diffusers_quietly
from truing.testing.shapes import COLOURS, SHAPES, SIDE
from truing.testing.tiny import require_known, seeded, special_ids

_FAMILIES = ("sd1", "sd2", "sdxl")
_WIDTH = 32
_SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def tiny_pipeline(family: str = "sd1", *, seed: int = 0, **unet: Any) -> Any:
    """A diffusers pipeline with random weights, for images of 32 by 32 pixels. `unet` overrides the UNet's settings.

    Families: sd1; sd2, which predicts v; and sdxl.
    """
    require_known("tiny pipeline", family, _FAMILIES)
    with diffusers_quietly() as diffusers, seeded(seed):
        tokenizer = clip_tokenizer(48)
        stages = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
        parts = {
            "tokenizer": tokenizer,
            "text_encoder": CLIPTextModel(text_config(tokenizer)).eval(),
            "unet": diffusers.UNet2DConditionModel(**_unet_config(family) | unet).eval(),
            "vae": diffusers.AutoencoderKL(block_out_channels=[4, 4], norm_num_groups=2, **stages).eval(),
            "scheduler": diffusers.DDIMScheduler(
                prediction_type="v_prediction" if family == "sd2" else "epsilon",
                clip_sample=False,
                set_alpha_to_one=False,
                **_SCHEDULE,
            ),
        }
        if family == "sdxl":
            second = CLIPTextModelWithProjection(text_config(tokenizer)).eval()
            return diffusers.StableDiffusionXLPipeline(
                tokenizer_2=tokenizer, text_encoder_2=second, add_watermarker=False, **parts
            )
        return diffusers.StableDiffusionPipeline(
            safety_checker=None, feature_extractor=None, requires_safety_checker=False, **parts
        )


def clip_tokenizer(length: int) -> Any:
    """The words of `truing.testing.shapes` are one token each. It spells any other word letter by letter."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges: list[Any] = []
    for word in ("and", *COLOURS, *SHAPES):
        # From the end, so that no merge for one word can take letters from the middle of another.
        merges += [(word[at], word[at + 1 :] + "</w>") for at in reversed(range(len(word) - 1))]
    merges = list(dict.fromkeys(merges))
    tokens = [*letters, *(f"{one}</w>" for one in letters), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocabulary, merges=merges, model_max_length=length)


def text_config(tokenizer: Any) -> Any:
    return CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=_WIDTH,
        intermediate_size=2 * _WIDTH,
        projection_dim=_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=tokenizer.model_max_length,
        **special_ids(tokenizer),
    )


def _unet_config(family: str) -> dict[str, Any]:
    """As in the real ones, there are cross-attention layers at a quarter of the latent's side, and at other sizes."""
    attends = (False, True, True) if family == "sdxl" else (True, True, True, False)
    config = {
        "sample_size": SIDE,
        "block_out_channels": [8] * len(attends),
        "layers_per_block": 1,
        "down_block_types": ["CrossAttn" * one + "DownBlock2D" for one in attends],
        "up_block_types": ["CrossAttn" * one + "UpBlock2D" for one in reversed(attends)],
        "cross_attention_dim": _WIDTH,
        "attention_head_dim": 2,
        "norm_num_groups": 2,
        "use_linear_projection": family != "sd1",
    }
    if family == "sdxl":
        config |= {
            "cross_attention_dim": 2 * _WIDTH,
            "transformer_layers_per_block": [1, 1, 2],
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 4,
            "projection_class_embeddings_input_dim": 6 * 4 + _WIDTH,
        }
    return config
