"""From what the user named to a `Classifier`."""

import os
from pathlib import Path
from typing import Any

from truing.core.errors import InputError
from truing.models.classifiers.model import Classifier
from truing.models.classifiers.settings import STATE_FILE, ClassifierKind, live_modality
from truing.models.classifiers.weights import LiveClassifier, PlainModule, StoredClassifier
from truing.models.sources.files import find_model


def open_classifier(settings: ClassifierKind, target: Any) -> Classifier:
    if isinstance(target, str | os.PathLike):
        if (state := Path(target) / STATE_FILE).exists():
            raise InputError(
                f"{state} holds a plain module's weights, and not its code. Build the module, "
                f"call safetensors.torch.load_model(module, {str(state)!r}), and give truing the module."
            )
        source = find_model(os.fspath(target), with_code=settings.trust_remote_code)
        return Classifier(StoredClassifier(source, settings), settings.batch_size, settings.classes)
    settings.refuse_moving()
    network, reader = target if isinstance(target, tuple) else (target, None)
    weights = LiveClassifier(network, reader) if live_modality(network) else PlainModule(network, reader)
    return Classifier(weights, settings.batch_size, settings.classes)
