"""From the names of a user's classes to those of a classifier."""

import numpy as np
import pytest
from torch import nn

import truing
from truing import InputError
from truing.models.sources.files import saved_class

CLASSES = [f"class {number}" for number in range(200)]
CLASSES += ["African elephant, Loxodonta africana", "crane, wading bird", "crane, hoist"]


def accuracy(label):
    module = nn.Linear(2, len(CLASSES)).requires_grad_(False)
    module.bias[200] = 100
    rows = [{"input": np.full(2, number, np.float32) / 9, "label": label} for number in range(4)]
    return (
        truing.check("utility", module, classes=CLASSES, labelled=rows, quiet=True)
        .findings[0]
        .metrics["accuracy"]
        .value
    )


@pytest.mark.parametrize(("label", "right"), [("African elephant", 1), ("african_elephant", 1), ("hoist", 0)])
def test_one_of_a_classes_synonyms_names_it(label, right):
    assert accuracy(label) == right


@pytest.mark.parametrize(("label", "nearest"), [("elephant", "African elephant"), ("crane", "crane, ")])
def test_a_part_of_a_name_or_a_shared_one_gets_the_nearest_among_all_classes(label, nearest):
    with pytest.raises(InputError, match=f"Did you mean {nearest}.* and 103 more"):
        accuracy(label)


def test_a_timm_model_is_an_image_classifier(write):
    config = write("resnet/config.json", '{"architecture": "resnet18", "num_classes": 3, "pretrained_cfg": {}}')
    assert saved_class(str(config.parent)).endswith("ForImageClassification")
