"""Tiny random vision-language models of real classes, with real processors, made without any download."""

import copy
from typing import Any

import transformers

from truing.models.backends.protocols import Network
from truing.models.vision_language.features import require_pillow
from truing.testing.tiny import require_known, seeded, tiny_model

_SIDE, _PATCH = 32, 8
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": _SIDE,
    "patch_size": _PATCH,
}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_MARKS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES]
# As in the real ones, a turn's content must be a list of parts.
_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tiny_vision_language_model(family: str = "idefics3", *, seed: int = 0) -> tuple[Network, Any]:
    """A tiny Llama behind a tiny vision tower, with random weights, and its processor. Families: idefics3 and llava."""
    require_known("tiny vision-language model", family, _FAMILIES)
    require_pillow("This model")
    language, tokenizer = tiny_model()
    tokenizer.add_special_tokens({"extra_special_tokens": _MARKS})
    tokenizer.chat_template = None
    text = copy.deepcopy(language.config)
    text.vocab_size = len(tokenizer)
    shared = {"text_config": text, "image_token_id": tokenizer.convert_tokens_to_ids("<image>")}
    with seeded(seed):
        config, processor = _FAMILIES[family](shared, tokenizer)
        return transformers.AutoModelForImageTextToText.from_config(config).eval(), processor


def _idefics3(shared: dict[str, Any], tokenizer: Any) -> tuple[Any, Any]:
    config = transformers.Idefics3Config(
        vision_config=dict(_TOWER), scale_factor=2, pad_token_id=tokenizer.pad_token_id, **shared
    )
    sizes = {"size": {"longest_edge": 2 * _SIDE}, "max_image_size": {"longest_edge": _SIDE}}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    tokens = (_SIDE // _PATCH // 2) ** 2
    return config, transformers.Idefics3Processor(images, tokenizer, image_seq_len=tokens, chat_template=_TEMPLATE)


def _llava(shared: dict[str, Any], tokenizer: Any) -> tuple[Any, Any]:
    config = transformers.LlavaConfig(vision_config=transformers.CLIPVisionConfig(**_TOWER), **shared)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": _SIDE}, crop_size=_SIDE)
    layout = {"patch_size": _PATCH, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return config, transformers.LlavaProcessor(images, tokenizer, chat_template=_TEMPLATE, **layout)


_FAMILIES = {"idefics3": _idefics3, "llava": _llava}
