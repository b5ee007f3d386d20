"""Opening a stored or a live language model in transformers."""

import copy
from typing import Any

from truing.core.errors import InputError
from truing.models.backends.transformers.engine import CausalEngine
from truing.models.backends.transformers.weights import LiveWeights, StoredWeights
from truing.models.language.model import LanguageModel
from truing.models.settings import LanguageModelKind
from truing.models.sources.files import ModelSource
from truing.models.vision_language.model import MODEL_TYPES, VisionLanguageModel, VisionLanguageWeights


def open_stored(settings: LanguageModelKind, source: ModelSource) -> LanguageModel:
    if source.model_type not in MODEL_TYPES:
        return LanguageModel(source.name, CausalEngine(StoredWeights(source, settings)), settings.batch_size)
    weights = VisionLanguageWeights(source, settings)
    return VisionLanguageModel(weights, settings.batch_size, splitting=settings.image_splitting)


def open_live(settings: LanguageModelKind, target: Any) -> LanguageModel:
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
