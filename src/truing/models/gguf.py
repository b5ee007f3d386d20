"""A GGUF file as a subject. It runs in llama.cpp, and is dequantized only where that cannot be."""

from collections.abc import Set
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from truing.core.extras import install_line, require
from truing.core.subjects import Capability
from truing.models.backends.llama_cpp.engine import LlamaCppEngine
from truing.models.language.model import LanguageModel
from truing.models.settings import LanguageModelKind
from truing.models.sources.files import ModelSource

_OF_TORCH = frozenset({Capability.WEIGHTS, Capability.GRADIENTS, Capability.ACTIVATIONS})


def open_gguf(source: ModelSource, settings: LanguageModelKind) -> LanguageModel:
    if settings.engine == "transformers":
        model = _dequantized(source, settings, "To run the file in llama.cpp, drop --engine transformers.")
        model.shared_options = {"engine": "transformers"}
        return model
    if settings.engine == "auto" and find_spec("llama_cpp") is None:
        fix = f"To run the file in llama.cpp, install the [llama-cpp] extra with: {install_line('llama-cpp')}"
        return _dequantized(source, settings, fix)
    require("llama_cpp", "--engine llama-cpp")
    return LlamaCppModel(source, settings)


class LlamaCppModel(LanguageModel):
    def __init__(self, source: ModelSource, settings: LanguageModelKind) -> None:
        super().__init__(source.name, LlamaCppEngine(source, settings.device), settings.batch_size)
        self._source, self._settings = source, settings

    def offering(self, wanted: Set[Capability]) -> Any:
        return self._dequantized if wanted & _OF_TORCH else self

    @cached_property
    def _dequantized(self) -> LanguageModel:
        fix = "llama.cpp gives no gradients, activations or weights to change. A run without them tests the file there."
        model = _dequantized(self._source, self._settings, fix)
        model.thinking, model.shared_options = self.thinking, self.shared_options
        return model


def _dequantized(source: ModelSource, settings: LanguageModelKind, fix: str) -> LanguageModel:
    from truing.models.backends.transformers.engine import CausalEngine
    from truing.models.backends.transformers.weights import StoredWeights

    model = LanguageModel(source.name, CausalEngine(StoredWeights(source, settings)), settings.batch_size)
    model.simulation = f"{source.name} was dequantized and run by transformers, so that finding is simulated. {fix}"
    return model
