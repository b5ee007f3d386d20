"""Tiny random classifiers of real classes, made without any download."""

import copy
from collections.abc import Sequence
from typing import Any

import transformers

from truing.models.backends.protocols import Network
from truing.testing.tiny import require_known, seeded, tiny_tokenizer

_BLOCKS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
_TEXT: dict[str, Any] = dict.fromkeys(("bert", "roberta", "llama"), _BLOCKS | {"max_position_embeddings": 128})
_IMAGE: dict[str, dict[str, Any]] = {
    "vit": {**_BLOCKS, "image_size": 8, "patch_size": 4},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"},
}


def tiny_classifier(
    family: str = "bert", classes: Sequence[str] = ("red", "green", "blue"), *, seed: int = 0, **config: Any
) -> tuple[Network, Any]:
    """A classifier with random weights, and its tokenizer or image processor. `config` overrides its configuration.

    Families: bert, roberta and llama for text; vit and resnet for images, which are resized to 8 by 8.
    """
    require_known("tiny classifier", family, _TEXT | _IMAGE)
    with seeded(seed):
        if family in _TEXT:
            reader, auto = tiny_tokenizer(), transformers.AutoModelForSequenceClassification
            shape = _TEXT[family] | {"vocab_size": len(reader), "pad_token_id": reader.pad_token_id}
        else:
            reader = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
            auto, shape = transformers.AutoModelForImageClassification, _IMAGE[family]
        names = {"id2label": dict(enumerate(classes)), "label2id": {name: at for at, name in enumerate(classes)}}
        network = auto.from_config(transformers.AutoConfig.for_model(family, **copy.deepcopy(shape | names | config)))
    return network.eval(), reader
