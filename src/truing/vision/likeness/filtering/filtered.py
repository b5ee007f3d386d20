"""A model with a low-pass filter on its input, as a subject."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from truing.core.data_subjects import DataSubject
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Transform
from truing.models.backends.protocols import Network
from truing.models.classifiers.model import Classifier
from truing.models.image_text.model import ImageTextModel
from truing.models.local import LocalModel, ModelWrapper
from truing.vision.likeness.filtering.filters import Filter, Model, remove_filter


class _Applicable:
    low_pass: Filter

    def apply(self, model: Model) -> Model:
        """Puts the filter before a model of your own, in place, and returns that model."""
        return self.low_pass.apply(model)

    def remove(self, model: Model) -> Model:
        """Undoes `apply`."""
        return remove_filter(model)


class FilteredModel(_Applicable, ModelWrapper):
    def __init__(self, base: LocalModel, low_pass: Filter) -> None:
        super().__init__(base, f"{base.name} behind {low_pass}", low_pass.fingerprint, {"filter": str(low_pass)})
        self.low_pass = low_pass

    def transformed(self, *transforms: Transform, lossless: bool = False) -> Self:
        """A step is calibrated on the images that the model will see."""
        filtered = (
            Transform(one.name, partial(self._apply_filtered, one), fingerprint([one.key, self.low_pass.fingerprint]))
            for one in transforms
        )
        return super().transformed(*filtered, lossless=lossless)

    def _apply_filtered(self, transform: Transform, base: LocalModel) -> None:
        with self._filtering(base.network):
            transform.apply(base)

    def _hooks(self) -> AbstractContextManager[object]:
        return self._filtering(self.network)

    @contextmanager
    def _filtering(self, network: Network) -> Iterator[None]:
        self.apply(network)
        try:
            yield
        finally:
            self.remove(network)


class FilteredClassifier(FilteredModel, Classifier):
    pass


class FilteredImageTextModel(FilteredModel, ImageTextModel):
    pass


@dataclass(frozen=True)
class StandaloneFilter(_Applicable, DataSubject):
    """A filter whose model is not at hand. It can still be applied to one."""

    name: str
    low_pass: Filter

    kind = "filter"

    def fingerprint(self) -> str:
        return self.low_pass.fingerprint

    def describe(self) -> dict[str, Any]:
        return {"filter": str(self.low_pass)}


def with_filter(low_pass: Filter, model: LocalModel) -> FilteredModel:
    """A subject of the same class that sees every image through the filter."""
    return (FilteredClassifier if isinstance(model, Classifier) else FilteredImageTextModel)(model, low_pass)
