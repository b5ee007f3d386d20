"""A model as an immutable value: where its weights come from, and what is done to them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

from truing.core.fingerprints import fingerprint
from truing.core.subjects import Transform


class Source(Protocol):
    @property
    def fingerprint(self) -> str:
        """A hash of the content, whatever its name or place."""


@dataclass(frozen=True)
class LiveSource:
    """A model object that the user holds. They may go on training it, so it is hashed anew each time."""

    hash_content: Callable[[], str]

    @property
    def fingerprint(self) -> str:
        return self.hash_content()


@dataclass(frozen=True)
class ModelRef:
    """It holds no weights and does no work. A backend opens it as an `Engine`."""

    source: Source
    transforms: tuple[Transform, ...] = ()

    def then(self, *transforms: Transform) -> Self:
        return replace(self, transforms=(*self.transforms, *transforms))

    def fingerprint(self) -> str:
        keys = [transform.key for transform in self.transforms]
        return fingerprint([self.source.fingerprint, *keys]) if keys else self.source.fingerprint
