"""From what the user named to a `LanguageModel`."""

import copy
import os
from typing import Any

from truing.core.errors import InputError
from truing.models.backends.transformers.engine import CausalEngine
from truing.models.backends.transformers.weights import LiveWeights, StoredWeights
from truing.models.gguf import open_gguf
from truing.models.language.memories import Edited, RestoredModel, read_memories
from truing.models.language.model import LanguageModel, Thinking
from truing.models.settings import LanguageModelKind
from truing.models.sources.files import find_model
from truing.models.vision_language.model import MODEL_TYPES, VisionLanguageModel, VisionLanguageWeights


def open_model(settings: LanguageModelKind, target: Any) -> LanguageModel:
    model = (
        _open_stored(settings, os.fspath(target))
        if isinstance(target, str | os.PathLike)
        else _open_live(settings, target)
    )
    _set_thinking(model, settings)
    edited = read_memories([target.memories], model) if isinstance(target, Edited) else []
    latest = {memory.concept: memory for memory in (*read_memories(settings.memories, model), *edited)}
    return RestoredModel(model, list(latest.values())) if latest else model


def _set_thinking(model: LanguageModel, settings: LanguageModelKind) -> None:
    enabled = {"auto": None, "on": True, "off": False}[settings.thinking]
    # llama.cpp and Ollama turn thinking on wherever a template can, and vLLM leaves it to the template.
    if enabled is None and model.source and model.source.gguf and model.encoder.thinks(None) is False:
        enabled, model.shared_options = True, {**model.shared_options, "thinking": "on"}
    model.thinking = Thinking(enabled, settings.reasoning_tokens)


def _open_stored(settings: LanguageModelKind, name: str) -> LanguageModel:
    source = find_model(name, with_code=settings.trust_remote_code)
    if source.gguf:
        return open_gguf(source, settings)
    if settings.engine == "llama-cpp":
        raise InputError(f"llama.cpp runs GGUF files, and {name} is none. Convert it, or drop --engine.")
    if source.model_type not in MODEL_TYPES:
        return LanguageModel(source.name, CausalEngine(StoredWeights(source, settings)), settings.batch_size)
    weights = VisionLanguageWeights(source, settings)
    return VisionLanguageModel(weights, settings.batch_size, splitting=settings.image_splitting)


def _open_live(settings: LanguageModelKind, target: Any) -> LanguageModel:
    if settings.engine == "llama-cpp":
        raise InputError("llama.cpp runs GGUF files, and no live model. Drop engine.")
    network, preprocessor = target if isinstance(target, tuple) else (target, None)
    has_vision = getattr(getattr(network, "config", None), "model_type", None) in MODEL_TYPES
    if has_vision and not hasattr(preprocessor, "image_processor"):
        raise InputError("A live vision-language model needs its processor. Pass (model, processor).")
    processor = preprocessor if hasattr(preprocessor, "tokenizer") else None
    tokenizer = processor.tokenizer if processor else preprocessor
    if not hasattr(tokenizer, "get_vocab"):
        raise InputError("A live model needs its tokenizer. Pass (model, tokenizer), or add tokenizer=tokenizer.")
    settings.refuse_moving()
    if processor and not has_vision and not tokenizer.chat_template:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = processor.chat_template
    weights = LiveWeights(network, tokenizer, processor)
    if has_vision:
        return VisionLanguageModel(weights, settings.batch_size, splitting=settings.image_splitting)
    return LanguageModel(weights.name, CausalEngine(weights), settings.batch_size)
