"""What the registry holds: checks, repairs, steps and more. Each is frozen settings with a lazy implementation."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, ClassVar

from truing.core.dispatch import by_capability, resolve
from truing.core.errors import NotApplicable
from truing.core.findings import Artefact, Direction, Finding, Limit
from truing.core.settings import Settings
from truing.core.subjects import Capability, Subject, unsupported_reason
from truing.core.wording import Unit, listed

COLLAPSED_SHARE = 0.75
"""The share of damaged replies above which a model counts as collapsed, whatever it was before."""
_ABILITIES = {
    Capability.GENERATE: "a model that writes replies",
    Capability.SCORE: "a model that scores given text",
    Capability.CLASSIFY: "a classifier",
    Capability.IMAGES: "a vision-language model",
    Capability.UNMASK: "a masked diffusion language model",
    Capability.MATCH: "an image-text model, such as CLIP or SigLIP",
    Capability.DRAW: "a text-to-image pipeline",
    Capability.GRADIENTS: "a model that can be trained",
    Capability.ACTIVATIONS: "a model whose activations can be read",
    Capability.WEIGHTS: "plain local weights, not yet packed by a quantiser",
    Capability.STORED_SCORES: "a benchmark's stored scores",
    Capability.TRIALS: "a model's stored trials",
    Capability.ROWS: "a table",
    Capability.REWARDS: "an environment with a reward for each stakeholder",
    Capability.GRAPH: "a graph with labelled nodes",
}


class Component(Settings):
    role: ClassVar[str]
    name: ClassVar[str]
    implementation: ClassVar[Any]
    """`"package.module:Name"`, imported only when the component runs; or the class itself.

    A check may give a mapping from capabilities to those, where it measures different things on different subjects.
    """
    needs: ClassVar[frozenset[Capability]] = frozenset()
    needs_one_of: ClassVar[frozenset[Capability]] = frozenset()
    is_listed: ClassVar[bool] = True
    """False for a check that only a repair can set up, to verify itself."""
    revision: ClassVar[int] = 1
    """Incremented when the same inputs give different evidence or another artefact. A stored run is then redone."""

    @classmethod
    def purpose(cls) -> str:
        return (inspect.getdoc(cls) or "").split("\n\n")[0].replace("\n", " ")

    @classmethod
    def fits(cls, capabilities: frozenset[Capability]) -> bool:
        return cls.needs <= capabilities and (not cls.needs_one_of or bool(cls.needs_one_of & capabilities))

    @classmethod
    def require(cls, subject: Subject) -> None:
        if not cls.fits(subject.capabilities):
            missing = sorted(cls.needs - subject.capabilities)
            wanted = listed(
                [_ABILITIES[one] for one in missing or sorted(cls.needs_one_of)], " and " if missing else " or "
            )
            lack = f"The {cls.role} {cls.name} needs {wanted}, and {subject.name} does not offer that."
            is_local = {Capability.WEIGHTS, Capability.GRADIENTS}.issuperset(missing)
            raise NotApplicable(f"{lack} {unsupported_reason(subject) if missing and is_local else ''}".strip())

    def wanted(self) -> frozenset[Capability]:
        """What it would use with these settings, also where it can do without."""
        return self.needs | self.needs_one_of

    def build(self, *arguments: Any) -> Any:
        return resolve(type(self).implementation)(self, *arguments)


@dataclass(frozen=True)
class MetricSpec:
    label: str
    unit: Unit = "share"
    better: Direction | None = "lower"
    limit: Limit | None = None
    headline: bool = False
    """Whether a repair that claims to improve the check is judged on this metric, and runs are ranked by it."""
    plotted: bool = False
    """Whether the report draws it even without a limit."""
    family: str | None = None
    """What a set of like metrics ranges over, such as "value" or "behaviour". `compare` names the hardest of each."""


class Check(Component):
    """Its implementation is built from `(settings, scope)`, and has the members of `CheckImpl`."""

    role = "check"
    metrics: ClassVar[Mapping[str, MetricSpec]]
    enabled_by: ClassVar[tuple[str, ...]] = ()
    """Beside other usual checks, an audit runs it only when it is given one of these options."""
    must_gain: ClassVar[bool] = False
    """Whether a repair must show a gain even where limits are met, as when the original may meet them too."""
    in_all_processes: ClassVar[bool] = True
    """Whether every process runs `measure`, and they share its items. If not, the first does while the rest wait."""
    compares_files: ClassVar[bool] = False
    """Whether it compares the shipped file with its original as stored. Then it runs first, and after no step."""
    reuses_results: ClassVar[bool] = False
    """Whether it only asks a language model for replies and scores, which may then come from the cache."""
    is_private: ClassVar[bool] = False
    """Whether its items are to be removed from the model. Then the run empties the cache, and adds nothing to it."""

    @property
    def stops_early(self) -> bool:
        """Whether it makes its interim analyses outside a quick audit too."""
        return False

    @property
    def wants_held_out_rows(self) -> bool:
        """In a repair: whether it has no items of its own, and runs only on training rows that the repair holds out."""
        return False

    @property
    def is_implied(self) -> bool:
        """Whether it follows from the run's other inputs. Then it is no part of the run's identity."""
        return False

    def build_for(self, subject: Subject, scope: Any) -> Any:
        if isinstance(table := type(self).implementation, Mapping):
            self.refuse_options_of_other_kinds(subject)
            return by_capability(table, subject)(self, scope)
        return self.build(scope)

    def refuse_options_of_other_kinds(self, subject: Subject) -> None:
        """For a check with several implementations, each of which reads only some of the options."""


class Repair(Component):
    """Its implementation is built from `(settings, subject, scope)`, and has the members of `RepairImpl`."""

    role = "repair"
    improves: ClassVar[tuple[str, ...]] = ()
    preserves: ClassVar[tuple[str, ...]] = ()
    sets_itself: ClassVar[tuple[str, ...]] = ()
    """Options of those checks that are the repair's to set, and not the user's."""
    harm_limits: ClassVar[Mapping[str, Mapping[str, Limit]]] = {"utility": {"loss_rise": Limit(max=0.10)}}
    """Limits that apply to the repaired subject only, by check and metric."""
    in_all_processes: ClassVar[bool] = False
    """Whether every process runs `write`, and they share its training. If not, the first does while the rest wait."""
    compresses: ClassVar[bool] = False
    """Whether its artefact is the file that ships, and should behave as the original does. Then the config's checks
    verify it too, it may use `scope.validation`, and what the original fails does not count against it."""
    may_start_over: ClassVar[bool] = True
    """Whether a new `revision` drops an earlier one's checkpoints. Not if they hold noise that is sampled once."""

    @classmethod
    def proposed_for(cls, check: Check, finding: Finding) -> Mapping[str, Any] | None:
        """None unless it fits this failed finding. Otherwise, the options that it needs beyond those of the check."""
        return {} if check.name in cls.improves else None

    @classmethod
    def can_start_from(cls, finding: Finding) -> bool:
        """From the failed check's finding on the unchanged subject. No repair can restore a collapsed model."""
        damage = finding.metrics.get("damage_rate")
        return not (damage and damage.value and damage.value > COLLAPSED_SHARE)


class Step(Component):
    """Its implementation is built from `(settings, argument, subject, scope)`, and has the members of `StepImpl`."""

    role = "step"
    needs = frozenset({Capability.WEIGHTS})
    example_arguments: ClassVar[tuple[str, ...]] = ()
    """What may follow the name and a hyphen. Empty for a step that takes no argument."""
    compresses: ClassVar[bool] = False
    """Whether the model should behave after it as it did before, as after quantization and unlike fine-tuning."""

    @classmethod
    def parse_argument(cls, text: str) -> Any:
        return text

    @classmethod
    def spellings(cls) -> list[str]:
        return [f"{cls.name}-{argument}" for argument in cls.example_arguments] or [cls.name]


class StepGroup(Component):
    """One name for several steps."""

    role = "step group"
    steps: ClassVar[tuple[str, ...]]


class Priority(IntEnum):
    """Of the kinds that recognise a target, the one with the highest priority opens it. Equals must not overlap."""

    ANY_NAME = 10
    """It takes any name for that of a model."""
    MODEL_CLASS = 20
    """It reads a model's configuration, which may take a download."""
    FORMAT = 30
    """It takes any file or object of some formats, as a table does."""
    LAYOUT = 40
    """It looks at columns or arrays, and takes any file of a few formats besides."""
    CONTENT = 50
    """It takes only what it can tell from the content or the type."""
    PLUG_IN = 60
    """Above ours, or a plug-in could never have a file that we take, such as any CSV."""


class SubjectKind(Component):
    """Its implementation opens a `Subject` from `(settings, target)`."""

    role = "subject"
    usual_checks: ClassVar[tuple[str, ...]] = ()
    offers: ClassVar[frozenset[Capability]] = frozenset(Capability)
    """The most that such a subject can have. A command shows the flags only of the kinds that it can run on."""
    priority: ClassVar[int] = Priority.PLUG_IN
    second_half: ClassVar[str | None] = None
    """An option that names the rest of such a subject. If it is given, the kind is asked about the pair."""

    @classmethod
    def recognises(cls, target: Any) -> bool:
        return False

    @classmethod
    def takes_on_request(cls, target: Any) -> bool:
        """Whether to open a target that another kind recognises first, when one of `usual_checks` is named."""
        return False

    @classmethod
    def private_content(cls, subject: Any) -> Any:
        """What the subject holds, if that is sent to helpers. It keys the requests that a run stores."""
        return None


class Loader(Component):
    """Its implementation reads a repair's artefact back: `(settings, path)` gives a subject, or a target to open."""

    role = "loader"
    implementation = "truing.core.components:load_path"

    @classmethod
    def sized_parts(cls, artefact: Artefact) -> tuple[str, ...]:
        """The files and folders that are refused if they have shrunk since the repair wrote them."""
        return (artefact.path,)


class SelfCheckingLoader(Loader):
    """For a format that shows by itself when it is cut short, so that users are free to edit it."""

    @classmethod
    def sized_parts(cls, artefact: Artefact) -> tuple[str, ...]:
        return ()


def load_path(_loader: Loader, path: Path) -> Path:
    return path
