"""A model behind a filter, as a subject."""

from dataclasses import dataclass
from typing import Any

from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability, Work
from truing.models.classifiers.model import Classifier
from truing.models.image_text.model import ImageTextModel
from truing.models.local import LocalModel
from truing.vision.likeness.filtering.filters import Filter, Model, remove_filter


class _ForYourModel:
    low_pass: Filter

    def apply(self, model: Model) -> Model:
        """Puts the filter before a model of your own, in place, and returns that model."""
        return self.low_pass.apply(model)

    def remove(self, model: Model) -> Model:
        """Undoes `apply`."""
        return remove_filter(model)


class _Filtering(_ForYourModel, LocalModel):
    bare: LocalModel

    def fingerprint(self) -> str:
        return fingerprint([self.bare.fingerprint(), self.low_pass.fingerprint])

    def describe(self) -> dict[str, Any]:
        return self.bare.describe() | {"filter": str(self.low_pass)}


class FilteredClassifier(_Filtering, Classifier):
    pass


class FilteredImageTextModel(_Filtering, ImageTextModel):
    pass


@dataclass(frozen=True)
class LoneFilter(_ForYourModel):
    """A filter whose model is not at hand. It can still be applied to one."""

    name: str
    low_pass: Filter

    kind = "filter"
    capabilities = frozenset[Capability]()

    def fingerprint(self) -> str:
        return self.low_pass.fingerprint

    def describe(self) -> dict[str, Any]:
        return {"filter": str(self.low_pass)}

    def seconds(self, work: Work) -> float:
        return 0.0

    def release(self) -> None:
        """It holds nothing heavy."""


def behind(low_pass: Filter, model: LocalModel) -> Any:
    """A subject of the same class, with weights of its own, that sees every image through the filter."""

    def apply(copy: LocalModel) -> None:
        low_pass.apply(copy.network)

    # `altered` copies a subject within its class, so its state is moved to one of the filtering class.
    filtered = object.__new__(FilteredClassifier if isinstance(model, Classifier) else FilteredImageTextModel)
    vars(filtered).update(vars(model.altered(apply)))
    filtered.name, filtered.low_pass, filtered.bare = f"{model.name} behind {low_pass}", low_pass, model
    # A repair of its weights would save them without the filter.
    filtered.capabilities = model.capabilities - {Capability.WEIGHTS, Capability.GRADIENTS}
    return filtered
