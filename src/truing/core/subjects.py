"""What the core knows of the thing examined. Subjects share these few members and no base class."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, Protocol, runtime_checkable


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


class Alterable(Subject, Protocol):
    """A subject with the `weights` capability."""

    def altered(self, change: Callable[[Any], None]) -> Subject:
        """A subject with weights of its own, to which `change` is applied when they are first needed.

        If it has `load()`, several processes call that together, and so share any training that `change` does.
        """


def seen_by(method: Any, subject: Any) -> Any:
    """What a subject offers may depend on a method's settings, as when it fits its device in 4 bits only."""
    return subject.seen_by(method) if hasattr(subject, "seen_by") else subject


def bare(subject: Any) -> Any:
    """The subject without what is only added to it at inference, such as memories. A shipping step changes this."""
    return getattr(subject, "bare", subject)
