"""From what the user named to a `DiffusionModel`."""

import inspect
import os
from typing import Any

from transformers import AutoModel, AutoModelForMaskedLM
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from truing.core.errors import InputError
from truing.models.backends.transformers.logging import loading
from truing.models.backends.transformers.weights import LiveWeights, StoredWeights
from truing.models.diffusion.model import SAVED_SAMPLER, DiffusionModel
from truing.models.diffusion.settings import DiffusionKind, SamplerOptions
from truing.models.sources.files import find_model


class StoredDiffusion(StoredWeights):
    def _auto_class(self) -> Any:
        own = getattr(self.config, "auto_map", {})
        if "AutoModelForMaskedLM" in own or "AutoModel" not in own or not self._settings.trust_remote_code:
            return AutoModelForMaskedLM
        with loading(self._full.name, "code"):
            _modernise(get_class_from_dynamic_module(own["AutoModel"], self._full.folder))
        return AutoModel

    def load(self, *, private: bool, lossless: bool = False) -> Any:
        network = super().load(private=private, lossless=lossless)
        network.config.use_cache = False  # LLaDA's code reads this, and transformers no longer sets it.
        return network


class LiveDiffusion(LiveWeights):
    def _require_kind(self) -> None:
        """Its class was recognised."""

    def _preprocessing(self) -> Any:
        return [self.tokenizer.get_vocab(), self.tokenizer.chat_template, self.tokenizer.special_tokens_map]


def open_diffusion_model(settings: DiffusionKind, target: Any) -> DiffusionModel:
    weights: StoredDiffusion | LiveDiffusion
    if isinstance(target, str | os.PathLike):
        source = find_model(os.fspath(target), with_code=settings.trust_remote_code)
        weights = StoredDiffusion(source, settings)
    else:
        network, tokenizer = target if isinstance(target, tuple) else (target, None)
        if not hasattr(tokenizer, "get_vocab"):
            raise InputError("A live model needs its tokenizer. Pass (model, tokenizer), or add tokenizer=tokenizer.")
        settings.refuse_moving()
        weights = LiveDiffusion(network, tokenizer)
    name = weights.name
    if getattr(weights.config, "is_decoder", False):
        raise InputError(f"{name} has is_decoder set, so it cannot see to the right of a mask. Mend its config.json.")
    return DiffusionModel(weights, settings.batch_size, _options(settings, weights.config, name), settings.draws)


def _options(settings: DiffusionKind, config: Any, name: str) -> SamplerOptions:
    """Those that were given, over those that were saved. Saved steps and blocks belong to the saved length."""
    given = settings.model_dump(include=set(SamplerOptions.model_fields), exclude_none=True)
    try:
        saved = SamplerOptions.model_validate(getattr(config, SAVED_SAMPLER, {})).model_dump(exclude_none=True)
    except ValueError:
        raise InputError(f"{name}, config.json: {SAVED_SAMPLER} holds no sampler's options. Remove it.") from None
    if "length" in given and given["length"] != saved.get("length"):
        saved |= {"unmask_steps": None, "block_length": None}
    if given.get("unmask_order") == "random":
        saved["ends_last"] = None
    return SamplerOptions(**saved | given)


def _modernise(network_class: Any) -> None:
    """LLaDA's code was written for transformers 4, and lacks two things that loading now asks of every class."""
    if not hasattr(network_class, "all_tied_weights_keys"):
        network_class.all_tied_weights_keys = {}
    tie = network_class.tie_weights
    if len(inspect.signature(tie).parameters) == 1:
        network_class.tie_weights = lambda self, *_, **__: tie(self)
