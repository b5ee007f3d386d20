"""The subject: what is audited. A model, a table and a graph share a protocol and no base class."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, fields
from enum import StrEnum
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable
from uuid import uuid4


class Capability(StrEnum):
    GENERATE = "generate"
    SCORE = "score"
    CLASSIFY = "classify"
    IMAGES = "images"
    UNMASK = "unmask"
    MATCH = "match"
    DRAW = "draw"
    GRADIENTS = "gradients"
    ACTIVATIONS = "activations"
    WEIGHTS = "weights"
    ROWS = "rows"
    STORED_SCORES = "stored scores"
    TRIALS = "trials"
    REWARDS = "rewards"
    GRAPH = "graph"


@dataclass(frozen=True)
class Work:
    """The size of a job, for the estimate that is printed before it starts."""

    read_tokens: int = 0
    written_tokens: int = 0
    trained_tokens: int = 0
    replies: int = 0
    """Each is a call, if an endpoint writes it."""
    helper: Any = field(default=None, compare=False)
    """The helper model that does this work, where it is not the subject."""
    is_at_most: bool = field(default=False, compare=False)
    """Whether it is a search's whole budget, which is spent only if the search finds nothing."""

    def __add__(self, other: "Work") -> "Work":
        sizes = (size.name for size in fields(self) if size.compare)
        return Work(*(getattr(self, size) + getattr(other, size) for size in sizes))


@runtime_checkable
class Subject(Protocol):
    """Opening a subject is cheap. Whatever is heavy loads on first use, and goes again with `release`."""

    name: str
    kind: str
    capabilities: frozenset[Capability]

    def fingerprint(self) -> str:
        """A hash of the content, whatever its name or place."""

    def describe(self) -> dict[str, Any]:
        """Facts for the report, as JSON."""

    def seconds(self, work: Work) -> float:
        """A rough time for `work` on this machine."""

    def release(self) -> None: ...


@dataclass(frozen=True)
class Transform:
    """A change to a model's weights, such as quantization, pruning or fine-tuning."""

    name: str
    apply: Callable[[Any], object] = field(compare=False, repr=False)
    """Changes a loaded model's network in place."""
    key: str = field(default_factory=lambda: uuid4().hex)
    """A hash of all that decides the result. Without one, the result is taken to be like no other."""


class Model:
    """A subject with local weights. These are the members that a run uses beyond those of any `Subject`."""

    name: str
    kind: str
    capabilities: frozenset[Capability]
    unsupported_reason = ""
    """Why it lacks a capability that its kind has, and the fix."""
    shared_options: Mapping[str, Any] = {}
    """What an original or a repaired copy must be opened with, to be measured in the same mode."""
    simulation = ""
    """Where it does not run in the engine that it ships in: a sentence that says so, and how to get the real result."""

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"

    @property
    def files(self) -> list[Path]:
        """Those that its weights come from."""
        return []

    @property
    def base_model(self) -> Any:
        """The model without what is only added at inference, such as memories. A shipping step changes this."""
        return self

    @property
    def revisions(self) -> dict[str, int]:
        """Those of what runs it, beside the components' own."""
        return {}

    @property
    def is_transformed(self) -> bool:
        return False

    def transformed(self, *transforms: Transform) -> Self:
        """The model after these transforms too, with weights of its own. Nothing is applied until it is loaded."""
        raise NotImplementedError

    def load(self) -> Self:
        """Loads the weights, if they are not loaded, and applies the transforms. Several processes share that work."""
        raise NotImplementedError

    def offering(self, wanted: Set[Capability]) -> Any:
        return self

    def for_method(self, settings: Any) -> Self:
        """With the capabilities that it has for the repair or step that has these settings."""
        return self

    def complete(self, target: Any) -> Any:
        """Supplies what a second model of the run lacks, as a module does for a state dict."""
        return target


@runtime_checkable
class Adaptable(Protocol):
    def offering(self, wanted: Set[Capability]) -> Any:
        """The same subject, opened so that it has more of these capabilities. Itself, if there is no such way."""


class Attachment(ABC):
    """An artefact that goes with a model and may not name one, such as a filter for a live model."""

    @abstractmethod
    def attach_to(self, model: Any) -> Any:
        """The subject that it makes with the model, or itself if it was made for another."""


def has_capability(target: object, capability: Capability) -> bool:
    """Whether `target` is an open subject with this capability."""
    return isinstance(target, Subject) and capability in target.capabilities


def offering(subject: Any, wanted: Set[Capability]) -> Any:
    """As a GGUF file is dequantized for gradients, and a server is asked whether it gives scores."""
    return subject.offering(wanted) if isinstance(subject, Adaptable) else subject


def base_model(subject: Any) -> Any:
    return subject.base_model if isinstance(subject, Model) else subject


def unsupported_reason(subject: Subject) -> str:
    return subject.unsupported_reason if isinstance(subject, Model) else ""
