"""The permission masks of a run's folder, from those of the files that it reads."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from truing.core.call_log import RemoteModel
from truing.core.files import user_path
from truing.core.permissions import mask_for
from truing.core.subjects import Capability, Model, Subject

_OF_MODELS = {Capability.GENERATE, Capability.ACTIVATIONS, Capability.MATCH, Capability.DRAW}


@dataclass(frozen=True)
class Masks:
    run: int
    """Withheld from all of the run's folder, for the sake of its data."""
    artefact: int
    """Withheld from an artefact and from checkpoints too, for the sake of the model's own files."""


def masks_of(subjects: Iterable[Subject], inputs: Iterable[Path], out: Path) -> Masks:
    data, weights = list(inputs), list[Path]()
    for subject in (one for one in subjects if not isinstance(one, RemoteModel)):
        (weights if subject.capabilities & _OF_MODELS else data).extend(_paths_of(subject))
    # A model's parents are left out: the hub's cache often lies in a private home folder.
    return Masks(mask_for(data, out), mask_for(weights, out, with_parents=False))


def _paths_of(subject: Subject) -> list[Path]:
    if isinstance(subject, Model) and (files := subject.files):
        return files
    return [user_path(subject.name)] if subject.name else []
