"""What a check, a repair and a shipping step implement. Optional members have defaults here."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from truing.core.components import Check
from truing.core.evidence import Evidence, Trial
from truing.core.findings import Artefact, Finding
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work


class CheckImpl:
    """Built from `(settings, scope)`, which reads and validates its inputs and must load no weights."""

    measures_first = False
    """Whether what it measures saves the other checks work."""

    def admit(self, subject: Any, /) -> Mapping[str, Work]:
        """Refuses a subject that the items do not fit. Names the work ahead, so that shared work counts once."""
        raise NotImplementedError

    def measure(self, subject: Any, evidence: Evidence, /) -> None:
        """Stores what one subject does with each item."""
        raise NotImplementedError

    def interim_analyses(self) -> Iterable["CheckImpl"]:
        """The same check on growing samples of its items, in case one settles a failure. They consult no helper."""
        return ()

    def consult(self, evidence: Evidence, /) -> None:
        """Runs helper models, such as an LLM judge, once the subject's weights have been released."""

    def prompts(self) -> Sequence[Any]:
        """Those that stand for what users ask a chat model, as it is shown them. A repair may calibrate on them."""
        return ()

    def judge(self, trial: Trial, card: Scorecard, /) -> str:
        """Fills in the card from stored evidence alone. Returns the clause to report if nothing is wrong."""
        raise NotImplementedError


class RepairImpl:
    """Built from `(settings, subject, scope)`, which reads and validates its inputs and must load no weights."""

    work = Work()
    helper_work: Sequence[Work] = ()
    """That of other models, such as a teacher."""

    def adjust_checks(self, checks: Sequence[Check], /) -> Sequence[Check]:
        """The settings to verify with. It may change them, drop some or add more."""
        return checks

    def write(self, subject: Any, staging: Path, scratch: Path, /) -> Artefact:
        """Writes the artefact's files under `staging`, leaving `subject` as it was."""
        raise NotImplementedError

    def preflight(self, out: Path, /) -> None:
        """Refusals that are too slow for planning, or depend on the run's folder. They come before any work."""

    def conclude(self, artefact: Artefact, findings: list[Finding], /) -> list[Finding]:
        """The report's findings. It may add advice to them, or one of its own."""
        return findings

    def put_to_use(self, artefact: Any, scratch: Path, /) -> Any:
        """The subject to verify, where that is not the artefact itself, as with training data.

        Given the reloaded artefact, it returns the model that this leads to. Given None, it returns the model to
        compare with, or None for the repair's own subject.
        """
        return artefact


class StepImpl(Protocol):
    """Built from `(settings, argument, subject, scope)`."""

    work: Work

    def apply(self, subject: Any, scratch: Path) -> None:
        """Changes `subject.network` in place. What it saves under `scratch` is there again if the run is resumed."""


Impl = TypeVar("Impl", CheckImpl, RepairImpl)


def with_defaults(base: type[Impl], implementation: Any) -> Impl:
    """A plug-in's implementation may be a plain class. It gets the defaults of the members that it leaves out."""
    if isinstance(implementation, base):
        return implementation
    adapted = base()
    for name in vars(base).keys() & set(dir(implementation)):
        if not name.startswith("_"):
            setattr(adapted, name, getattr(implementation, name))
    return adapted
