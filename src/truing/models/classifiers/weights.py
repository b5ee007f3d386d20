"""Where a classifier's weights come from: a folder, a live model of transformers, or a plain module."""

import copy
import inspect
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_model
from torch import nn
from transformers import AutoImageProcessor, AutoModelForImageClassification, AutoModelForSequenceClassification

from truing.core.errors import InputError, first_line
from truing.core.fingerprints import file_fingerprint, fingerprint
from truing.models.backends.transformers.logging import loading
from truing.models.backends.transformers.weights import LiveWeights, StoredWeights, Weights, state_fingerprint
from truing.models.classifiers.settings import live_modality, modality_of
from truing.models.nn.hooks import attached
from truing.models.ref import LiveSource, ModelRef


class StoredClassifier(StoredWeights):
    @property
    def modality(self) -> str | None:
        return "image" if self._is_timm else modality_of((self.config.architectures or [""])[0])

    @property
    def _is_timm(self) -> bool:
        return self.config.model_type == "timm_wrapper"

    def _auto_class(self) -> Any:
        if self.modality is None:
            raise InputError(
                f"{self._source.name} adapts {self._full.name}, which does not name the classes. "
                "Merge the adapter with merge_and_unload and save the model, or give the live PeftModel."
            )
        return AutoModelForSequenceClassification if self.modality == "text" else AutoModelForImageClassification

    def _load_tokenizer(self) -> Any:
        if self.modality == "text":
            return super()._load_tokenizer()
        for source in (self._source, self._full):
            files = ("preprocessor_config.json", "processor_config.json", *["config.json"] * self._is_timm)
            if any((source.folder / name).exists() for name in files):
                with loading(source.name, "image processor"):
                    return AutoImageProcessor.from_pretrained(source.folder, **self._options)
        return None


class LiveClassifier(LiveWeights):
    @property
    def modality(self) -> str | None:
        return live_modality(self._network)

    def _require_kind(self) -> None:
        if self.modality == "text" and not hasattr(self.tokenizer, "get_vocab"):
            raise InputError("A live text classifier needs its tokenizer. Pass (model, tokenizer).")
        if self.modality == "image" and not (self.tokenizer is None or hasattr(self.tokenizer, "preprocess")):
            raise InputError("A live image classifier goes with its image processor. Pass (model, processor).")

    def _preprocessing(self) -> Any:
        if self.modality == "text":
            return self.tokenizer.get_vocab()
        return [self.tokenizer and self.tokenizer.to_json_string(), attached(self._network)]


class PlainModule(Weights):
    """A module that the user holds, or with `state`, a copy of it that has the weights of that file."""

    config = modality = None

    def __init__(self, module: nn.Module, transform: Any, state: Path | None = None) -> None:
        first = next((weight for weight in module.parameters() if weight.is_floating_point()), None)
        values = module.state_dict().values()
        if first is None or any(nn.parameter.is_lazy(value) or not torch.is_tensor(value) for value in values):
            raise InputError(f"This {type(module).__name__} has no plain, initialised weights. Give a trained module.")
        if transform is not None and not callable(transform):
            raise InputError("What goes with a module is a function from one input to a tensor: (module, transform).")
        self.tokenizer, self.device, self.dtype = transform, first.device, first.dtype
        self._module, self._state = module, state
        self.name, self.ref = type(module).__name__, ModelRef(LiveSource(self._hash_content))

    def load(self, *, private: bool, lossless: bool = False) -> nn.Module:
        if not private and self._state is None:
            return self._module
        name = type(self._module).__name__
        try:
            network = copy.deepcopy(self._module)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"This {name} cannot be copied ({first_line(error)}). Let copy.deepcopy work.") from None
        if self._state:
            try:
                load_model(network, self._state)
            except (RuntimeError, SafetensorError, OSError) as error:
                fix = "Give the module that it was made from."
                raise InputError(f"{self._state} does not fit this {name} ({first_line(error)}). {fix}") from None
        return network.eval().requires_grad_(False)

    @property
    def skeleton(self) -> nn.Module:
        return self._module

    def _hash_content(self) -> str:
        weights = file_fingerprint(self._state) if self._state else state_fingerprint(self._module)
        layers = [type(layer).__qualname__ for layer in self._module.modules()]
        return fingerprint([weights, layers, _described(self.tokenizer), *attached(self._module)])

    def describe(self) -> dict[str, Any]:
        return {"format": "state dict" if self._state else "live"}


def _described(transform: Any) -> Any:
    """Without the addresses that a function's `repr` holds, which differ from run to run."""
    if inspect.isfunction(transform):
        code = transform.__code__
        constants = [repr(constant) for constant in code.co_consts if not inspect.iscode(constant)]
        bound = [*(transform.__defaults__ or ()), *(cell.cell_contents for cell in transform.__closure__ or ())]
        # A function that is bound may be this one again, so it counts by its name.
        values = [one.__qualname__ if inspect.isfunction(one) else _plain_repr(one) for one in bound]
        return [code.co_code.hex(), code.co_names, constants, values]
    if isinstance(transform, partial):
        keywords = {name: _plain_repr(value) for name, value in transform.keywords.items()}
        return [_described(transform.func), [*map(_plain_repr, transform.args)], keywords]
    return _plain_repr(transform)


def _plain_repr(value: Any) -> str:
    return type(value).__qualname__ if " at 0x" in repr(value) else repr(value)
