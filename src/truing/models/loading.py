"""From what the user named to a `LanguageModel`."""

import os
from typing import Any

from truing.core.errors import InputError
from truing.models.gguf import open_gguf
from truing.models.language.memories import Edited, RestoredModel, read_memories
from truing.models.language.model import LanguageModel, Thinking
from truing.models.settings import LanguageModelKind
from truing.models.sources.files import find_model


def open_model(settings: LanguageModelKind, target: Any) -> LanguageModel:
    if isinstance(target, str | os.PathLike):
        model = _open_stored(settings, os.fspath(target))
    else:
        from truing.models.transformers_loading import open_live

        model = open_live(settings, target)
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
    from truing.models.transformers_loading import open_stored  # It takes seconds, and a GGUF file runs without it.

    return open_stored(settings, source)
