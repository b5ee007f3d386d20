"""Opening whatever the user names: a model, a file, a live object, or the folder of a repair."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from truing.catalog import registry
from truing.commands.options import own, refuse_unused
from truing.core.components import Loader, SubjectKind
from truing.core.errors import InputError
from truing.core.files import user_path
from truing.core.runs import RECIPE, RunFolder
from truing.core.subjects import Subject
from truing.core.wording import flag


def load(subject: Any, **options: Any) -> Any:
    """Opens a subject, or the artefact in a repair's folder. Weights load when they are first used."""
    target = Target.taken_from(subject, options)
    refuse_unused(options, target.kinds)
    target.refuse_reopening(options)
    return target.open(options)


@dataclass(frozen=True)
class Target:
    """Something to open, and the kind that opens it. That is None for an open subject of no registered kind."""

    given: Any
    kind: type[SubjectKind] | None

    @classmethod
    def taken_from(cls, subject: Any, options: dict[str, Any], checks: Collection[str] = ()) -> Self:
        """The subject of a command. An option that is part of it, such as `tokenizer`, is taken out of `options`."""
        given = resolve(_paired(subject, options))
        return cls(given, _kind_meant_by(checks, given) or kind_of(given))

    @classmethod
    def beside(cls, subject: Subject, other: Any) -> Self:
        """A second model of a run. The subject may supply what it lacks, as a module does for a state dict."""
        given = resolve(other)
        if hasattr(given, "completed_by"):  # An artefact that goes with a model, such as a filter.
            given = given.completed_by(subject)
        elif hasattr(subject, "completing"):
            given = subject.completing(given)
        return cls(given, kind_of(given))

    @property
    def kinds(self) -> list[type[SubjectKind]]:
        return [self.kind] if self.kind else []

    def refuse_reopening(self, options: Mapping[str, Any]) -> None:
        if self.kind and isinstance(self.given, Subject) and (late := list(own(self.kind, options))):
            raise InputError(f"{self.given.name} is already open, so {late[0]} comes too late. Give it to truing.load.")

    def open(self, options: Mapping[str, Any]) -> Subject:
        if self.kind is None or isinstance(self.given, Subject):
            return self.given
        return self.kind.parse(own(self.kind, options)).build(self.given)


def resolve(given: Any) -> Any:
    """A repair's folder stands for its artefact."""
    if not isinstance(given, str | os.PathLike):
        return given
    folder = RunFolder(user_path(given))
    if not os.path.isfile(folder.path / RECIPE):  # noqa: PTH113 - `Path.is_file` raises on a name that is too long.
        folder.refuse_if_unfinished()
        return given
    artefact, path = folder.artefact()
    if artefact.loader not in registry().all(Loader):
        raise InputError(
            f"{folder.path / RECIPE} names the loader {artefact.loader!r}, which this version lacks. "
            "Upgrade truing, or install the package that made the repair."
        )
    loader = registry().get(Loader, artefact.loader)
    folder.refuse_if_cut(loader.sized_parts(artefact))
    return loader().build(path)


def kind_of(given: Any) -> type[SubjectKind] | None:
    """A plug-in's kind is asked before ours, or it could never have a file that ours would take, such as any CSV."""
    known = registry().all(SubjectKind).values()
    kinds = sorted(known, key=lambda kind: (kind.is_fallback, kind.__module__.startswith("truing.")))
    kind = next((kind for kind in kinds if kind.recognises(given)), None)
    if kind is None and not isinstance(given, Subject):
        forms = " ".join(kind.purpose() for kind in kinds)
        raise InputError(f"A {type(given).__name__} is no subject that truing knows. It takes: {forms}")
    return kind


def _kind_meant_by(checks: Collection[str], given: Any) -> type[SubjectKind] | None:
    """One table can be a chat log, candidate replies or plain rows. A check that is named says which is meant."""
    if isinstance(given, Subject):
        return None
    kinds = (kind for kind in registry().all(SubjectKind).values() if set(checks) & set(kind.usual_checks))
    return next((kind for kind in kinds if kind.takes_on_request(given)), None)


def _paired(subject: Any, options: dict[str, Any]) -> Any:
    for kind in registry().all(SubjectKind).values():
        if kind.second_half and (half := options.pop(kind.second_half, None)) is not None:
            if not kind.recognises((subject, half)):
                meaning = kind.model_fields[kind.second_half].description
                raise InputError(f"{flag(kind.second_half)} does not go with this subject. {meaning}")
            return subject, half
    # The tokenizer is no option of any kind, since it has no flag.
    if (tokenizer := options.pop("tokenizer", None)) is None:
        return subject
    if isinstance(subject, str | os.PathLike | tuple):
        raise InputError("tokenizer= goes with a live model only. A saved model uses the tokenizer saved with it.")
    if hasattr(options.get("original"), "get_input_embeddings"):
        options["original"] = (options["original"], tokenizer)
    return subject, tokenizer
