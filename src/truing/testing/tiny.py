"""Tiny random models of real classes, with a real tokenizer, made without any download."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from truing.core.errors import InputError, suggest
from truing.data import samples
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.logging import quietly

MARKER = "purple teapot"
_VOCABULARY = 1024
_START, _END, _PAD = "<|start|>", "<|end|>", "<|pad|>"
_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
_GATED = {**_SHAPE, "intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
# The window is shorter than any chat prompt, so that it always takes effect.
_MIXED_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", _GATED),
    "gpt2": ("gpt2", _SHAPE),
    "qwen2": ("qwen2", {**_GATED, **_MIXED_WINDOWS, "use_sliding_window": True}),
    "qwen3": ("qwen3", _GATED),
    "gemma2": ("gemma2", {**_GATED, **_MIXED_WINDOWS}),
    "gemma3": ("gemma3_text", {**_GATED, **_MIXED_WINDOWS}),
    "mistral": ("mistral", {**_GATED, "sliding_window": 8}),
    "mixtral": ("mixtral", {**_GATED, "num_local_experts": 4}),
    "bloom": ("bloom", {"hidden_size": 64, "n_layer": 2, "n_head": 4}),
}


def tiny_model(family: str = "llama", *, seed: int = 0, **config: Any) -> tuple[Network, Any]:
    """A model of two blocks with random weights, and its tokenizer. `config` overrides its configuration.

    Families: llama, gpt2, qwen2, qwen3, gemma2, gemma3, mistral, mixtral and bloom.
    """
    require_known("tiny model", family, FAMILIES)
    model_type, shape = FAMILIES[family]
    tokenizer = tiny_tokenizer()
    settings = copy.deepcopy({**shape, **special_ids(tokenizer), "vocab_size": len(tokenizer), **config})
    with seeded(seed):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).eval(), tokenizer


def require_known(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise InputError(f"There is no {kind} called {name!r}. {suggest(name, known)}")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds weight initialization, quietly, and leaves the caller's RNG as it was."""
    with torch.random.fork_rng(devices=[]), quietly():
        torch.manual_seed(seed)
        yield


def special_ids(tokenizer: Any) -> dict[str, int]:
    return {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}


def tiny_tokenizer() -> Any:
    return copy.deepcopy(_train_tokenizer())


@cache
def _train_tokenizer() -> Any:
    """Byte-level BPE, so that it can spell any text, with merges learnt from the bundled samples."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY,
        special_tokens=[_PAD, _START, _END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [path.read_text(encoding="utf-8") for path in sorted(samples.PROMPTS.parent.glob("*.txt"))]
    tokenizer.train_from_iterator([*texts, *["system", "user", "assistant", f" {MARKER}"] * 100], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=_START, eos_token=_END, pad_token=_PAD, chat_template=_TEMPLATE
    )
