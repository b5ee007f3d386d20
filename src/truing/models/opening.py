"""From what the user named to a `LanguageModel`."""

import os
from typing import Any

from truing.core.errors import InputError
from truing.models.language import LanguageModel
from truing.models.settings import LanguageModelKind
from truing.models.sources import find_model
from truing.models.weights import LiveWeights, StoredWeights


def open_model(settings: LanguageModelKind, target: Any) -> LanguageModel:
    if isinstance(target, str | os.PathLike):
        source = find_model(os.fspath(target), with_code=settings.trust_remote_code)
        return LanguageModel(source.name, StoredWeights(source, settings), settings.batch_size)
    if not isinstance(target, tuple) or not hasattr(target[1], "get_vocab"):
        raise InputError("A live model needs its tokenizer. Pass (model, tokenizer), or add tokenizer=tokenizer.")
    settings.refuse_moving()
    network, tokenizer = target
    name = network.config.name_or_path or type(network).__name__
    return LanguageModel(name, LiveWeights(network, tokenizer), settings.batch_size)
