"""Opening whatever the user names: a model, a file, a live object, or the folder of a repair."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from truing.catalog import registry
from truing.core.components import Loader, SubjectKind
from truing.core.errors import InputError
from truing.core.files import user_path
from truing.core.runs import RECIPE, RunFolder
from truing.core.subjects import Subject
from truing.core.wording import flag
from truing.run.options import own, refuse_unused

Kind = type[SubjectKind] | None
"""None for an open subject of no registered kind."""


def load(subject: Any, **options: Any) -> Any:
    """Opens a subject, or the artefact in a repair's folder. Weights load when they are first used."""
    target, kind = find_subject(subject, options)
    refuse_unused(options, [kind] if kind else [])
    refuse_reopening(target, kind, options)
    return open_subject(target, kind, options)


def find_subject(subject: Any, options: dict[str, Any], checks: Collection[str] = ()) -> tuple[Any, Kind]:
    """What to open, and its kind. An option that is part of it, such as `tokenizer`, is taken out of `options`."""
    target = resolve(_pair_with_option(subject, options))
    return target, _kind_meant_by(checks, target) or kind_of(target)


def refuse_reopening(target: Any, kind: Kind, options: Mapping[str, Any]) -> None:
    if kind and isinstance(target, Subject) and (late := list(own(kind, options))):
        raise InputError(f"{target.name} is already open, so {late[0]} comes too late. Give it to truing.load.")


def open_subject(target: Any, kind: Kind, options: Mapping[str, Any]) -> Subject:
    return target if kind is None or isinstance(target, Subject) else kind.parse(own(kind, options)).build(target)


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


def kind_of(given: Any) -> Kind:
    kinds = _by_priority()
    kind = next((kind for kind in kinds if kind.recognises(given)), None)
    if kind is None and not isinstance(given, Subject):
        forms = " ".join(kind.purpose() for kind in kinds)
        raise InputError(f"A {type(given).__name__} is no subject that truing knows. It takes: {forms}")
    return kind


def _by_priority() -> list[type[SubjectKind]]:
    return sorted(registry().all(SubjectKind).values(), key=lambda kind: (-kind.priority, kind.name))


def _kind_meant_by(checks: Collection[str], given: Any) -> Kind:
    """One table can be a chat log, candidate replies or plain rows. A check that is named says which is meant."""
    if isinstance(given, Subject):
        return None
    kinds = (kind for kind in _by_priority() if set(checks) & set(kind.usual_checks))
    return next((kind for kind in kinds if kind.takes_on_request(given)), None)


def _pair_with_option(subject: Any, options: dict[str, Any]) -> Any:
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
