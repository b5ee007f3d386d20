"""Opening whatever the user names: a model, a file, a live object, or the folder of a repair."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from truing.catalog import registry
from truing.commands.options import own, refuse_unused
from truing.core.components import Loader, SubjectKind
from truing.core.errors import InputError
from truing.core.files import user_path
from truing.core.runs import RECIPE, RunFolder
from truing.core.subjects import Subject
from truing.core.wording import flag


@dataclass(frozen=True)
class _Taken:
    """A target whose kind has been settled by the check that the user named."""

    kind: type[SubjectKind]
    target: Any


def load(subject: Any, **options: Any) -> Any:
    """Opens a subject, or the artefact in a repair's folder. Weights load when they are first used."""
    target = resolve(paired(subject, options))
    kind = kind_of(target)
    refuse_unused(options, [kind] if kind else [])
    refuse_reopening(target, options)
    return open_subject(target, options)


def refuse_reopening(target: Any, options: Mapping[str, Any]) -> None:
    kind = kind_of(target)
    if kind and isinstance(target, Subject) and (late := list(own(kind, options))):
        raise InputError(f"{target.name} is already open, so {late[0]} comes too late. Give it to truing.load.")


def paired(subject: Any, options: dict[str, Any]) -> Any:
    """Takes an option that completes the subject out of the options, and pairs the two."""
    for kind in registry().all(SubjectKind).values():
        if kind.second_half and (half := options.pop(kind.second_half, None)) is not None:
            if not kind.recognises((subject, half)):
                meaning = kind.model_fields[kind.second_half].description
                raise InputError(f"{flag(kind.second_half)} does not go with this subject. {meaning}")
            return subject, half
    return _with_tokenizer(subject, options)


def _with_tokenizer(subject: Any, options: dict[str, Any]) -> Any:
    """Takes `tokenizer=` out of the options, and pairs it with the live model that it belongs to."""
    tokenizer = options.pop("tokenizer", None)
    if tokenizer is None:
        return subject
    if isinstance(subject, str | os.PathLike | tuple):
        raise InputError("tokenizer= goes with a live model only. A saved model uses the tokenizer saved with it.")
    if is_bare_model(options.get("original")):
        options["original"] = (options["original"], tokenizer)
    return subject, tokenizer


def is_bare_model(target: Any) -> bool:
    return hasattr(target, "get_input_embeddings")


def resolve(target: Any) -> Any:
    """A repair's folder stands for its artefact."""
    if not isinstance(target, str | os.PathLike):
        return target
    folder = RunFolder(user_path(target))
    if not os.path.isfile(folder.path / RECIPE):  # noqa: PTH113 - `Path.is_file` raises on a name that is too long.
        folder.refuse_if_unfinished()
        return target
    artefact, path = folder.artefact()
    if artefact.loader not in registry().all(Loader):
        raise InputError(
            f"{folder.path / RECIPE} names the loader {artefact.loader!r}, which this version lacks. "
            "Upgrade truing, or install the package that made the repair."
        )
    loader = registry().get(Loader, artefact.loader)
    folder.refuse_if_cut(loader.sized_parts(artefact))
    return loader().build(path)


def meant_for(checks: Collection[str], target: Any) -> Any:
    """One table can be a chat log, candidate replies or plain rows. A check that is named says which is meant."""
    for kind in registry().all(SubjectKind).values() if not isinstance(target, Subject) else ():
        if set(checks) & set(kind.usual_checks) and kind.takes_on_request(target):
            return _Taken(kind, target)
    return target


def kind_of(target: Any) -> type[SubjectKind] | None:
    """None for a subject that is already open and of no registered kind."""
    if isinstance(target, _Taken):
        return target.kind
    kinds = sorted(registry().all(SubjectKind).values(), key=lambda kind: kind.is_fallback)
    kind = next((kind for kind in kinds if kind.recognises(target)), None)
    if kind is None and not isinstance(target, Subject):
        forms = " ".join(kind.purpose() for kind in kinds)
        raise InputError(f"A {type(target).__name__} is no subject that truing knows. It takes: {forms}")
    return kind


def open_subject(target: Any, options: Mapping[str, Any]) -> Subject:
    kind = kind_of(target)
    if kind is None or isinstance(target, Subject):
        return target
    return kind.parse(own(kind, options)).build(target.target if isinstance(target, _Taken) else target)


def beside(subject: Subject, target: Any) -> Any:
    """What to open as a second subject. The first may supply what it lacks, as a module does for a state dict."""
    target = resolve(target)
    if completed_by := getattr(target, "completed_by", None):  # An artefact that goes with a model, such as a filter.
        return completed_by(subject)
    completing = getattr(subject, "completing", None)
    return completing(target) if completing else target
