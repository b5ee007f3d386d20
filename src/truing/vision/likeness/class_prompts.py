"""Class prompts for zero-shot classification with an image-text model."""

from typing import Any

from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.wording import count
from truing.data.records import read_records
from truing.vision.likeness.benchmark import CLASSES, IMAGENET_CLASSES, IMAGENET_OUTPUTS
from truing.vision.likeness.settings import StudyOptions

_TEMPLATE = "a photo of a {}."


class ClassPrompts:
    def __init__(self, settings: StudyOptions, scope: Scope) -> None:
        self._is_given = settings.templates is not None or settings.imagenet_names is not None
        self.templates, self.names = [_TEMPLATE], list(CLASSES)
        self.members = [[index] for index in range(len(CLASSES))]
        """For each of the 16 classes, the indices of its names."""
        if settings.templates is not None:
            self.templates = scope.read("templates", settings.templates, _read_templates)
        if settings.imagenet_names is not None:
            # The other names would only add to the softmax's denominator, which decides nothing.
            names = scope.read("imagenet_names", settings.imagenet_names, _read_imagenet_names)
            used = sorted(output for outputs in IMAGENET_OUTPUTS for output in outputs)
            self.names = [names[output] for output in used]
            self.members = [[used.index(output) for output in outputs] for outputs in IMAGENET_OUTPUTS]

    @property
    def texts(self) -> list[str]:
        return [template.replace("{}", name) for name in self.names for template in self.templates]

    def refuse_for(self, subject: str) -> None:
        if self._is_given:
            raise InputError(f"--templates and --imagenet-names are for image-text models, and {subject} is none.")


def _read_templates(source: Any) -> list[str]:
    records = read_records(source, ("template", "text"))
    templates = [(record.text("template", "text") or "").strip() for record in records]
    for record, template in zip(records, templates, strict=True):
        if "{}" not in template:
            raise record.error("this template has no {} for the class. Add one.")
    return templates


def _read_imagenet_names(source: Any) -> list[str]:
    names = [(record.text("name", "text") or "").strip() for record in read_records(source, ("name", "text"))]
    if len(names) != IMAGENET_CLASSES or not all(names):
        found = count(sum(map(bool, names)), "name")
        raise InputError(
            f"--imagenet-names has {found}. Give ImageNet's 1,000, one a line, in the order of its classes."
        )
    return names
