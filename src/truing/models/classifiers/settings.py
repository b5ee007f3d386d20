"""The classifier as a kind of subject. Imports no torch."""

import os
import sys
from collections.abc import Set
from pathlib import Path
from typing import Annotated, Any

from truing.core.components import Priority
from truing.core.errors import InputError
from truing.core.settings import Names, Settings, Source, Trait
from truing.core.subjects import Capability, Subject, has_capability
from truing.core.wording import flag, listed
from truing.models.settings import PackableKind, first_of_pair, live_classes

STATE_FILE = "state_dict.safetensors"
HEADS = {"ForSequenceClassification": "text", "ForImageClassification": "image"}


class LabelledColumns(Settings):
    label: str | None = None
    """For a classifier: the column of labels, if it is not called label, class, target, category or y."""
    inputs: Names = ()
    """For a classifier: the column of texts or image paths, two columns of texts, or the columns of numbers."""

    def refuse_foreign(self, subject: Subject, of_classifiers: Set[str], of_both: Set[str] = frozenset()) -> None:
        """All other options are for language models."""
        if Capability.CLASSIFY in subject.capabilities:
            foreign, owner = self.model_fields_set - of_classifiers - of_both, "language model"
        else:
            foreign, owner = self.model_fields_set & of_classifiers, "classifier"
        if foreign:
            raise InputError(
                f"Only a {owner} takes {listed([*map(flag, sorted(foreign))])}, and {subject.name} is none."
            )


class LabelledTest(LabelledColumns):
    """The options of the checks that read a classifier's test rows."""

    labelled: Annotated[Source, Trait.SHARED] = None
    """For a classifier: labelled rows that it was not trained on."""

    def refuse_options_of_other_kinds(self, subject: Subject) -> None:
        self.refuse_foreign(subject, of_classifiers=LabelledTest.model_fields.keys())


class ClassifierKind(PackableKind):
    """A text or image classifier of transformers, by hub id, folder or live; or any nn.Module that gives logits."""

    name = "classifier"
    priority = Priority.MODEL_CLASS
    implementation = "truing.models.classifiers.loading:open_classifier"
    usual_checks = ("utility", "drift", "recall")
    offers = frozenset({Capability.CLASSIFY, Capability.WEIGHTS, Capability.GRADIENTS, Capability.ACTIVATIONS})

    classes: Names = ()
    """The names of a classifier's classes, in the order of its outputs, where the model does not hold them."""

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if isinstance(target, str | os.PathLike):
            from truing.models.sources.files import saved_class

            has_state = os.path.isfile(Path(target) / STATE_FILE)  # noqa: PTH113 - A long name must not raise.
            return has_state or modality_of(saved_class(os.fspath(target))) is not None
        target = first_of_pair(target)
        torch = sys.modules.get("torch")  # Whoever holds a module has imported it.
        if torch and isinstance(target, torch.nn.Module):
            return not hasattr(target, "can_generate") or live_modality(target) is not None
        return has_capability(target, Capability.CLASSIFY)


def modality_of(class_name: str) -> str | None:
    return next((modality for head, modality in HEADS.items() if head in class_name), None)


def live_modality(network: Any) -> str | None:
    """What a live model of transformers classifies. None for any other module."""
    if not hasattr(network, "can_generate"):
        return None
    return modality_of(" ".join(ancestor.__name__ for ancestor in live_classes(network)))
