"""Turns settings into a command's flags. Values stay text here; the settings validate them, as they do for Python."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from cyclopts import Group, Parameter
from pydantic import BeforeValidator
from pydantic.fields import FieldInfo

from truing.catalog import registry
from truing.core.components import Check, Step, SubjectKind
from truing.core.settings import Settings, Source, Trait
from truing.core.subjects import Capability
from truing.run.options import AuditOptions, fields_of, helper_fields

_SUBJECT = Annotated[
    str,
    Parameter(
        group=Group("Subject", sort_key=-1),
        help="A model (hub id, folder or GGUF file), an endpoint's URL, a table, an environment (MO-Gymnasium id or "
        ".npz), a graph (.npz, tables of nodes and edges, or OGB folder), or a repair's folder.",
    ),
]


def flag_groups(run_options: type[Settings], methods: list[Any]) -> dict[str, Mapping[str, FieldInfo]]:
    """The options of a command, under the headings of its help. The first method is the one that the user named."""
    is_audit = run_options is AuditOptions
    known = registry().all(SubjectKind).values()
    kinds = [kind for kind in known if any(one.fits(kind.offers) for one in (methods if is_audit else methods[:1]))]
    steps = [step for step in registry().all(Step).values() if any(kind.offers >= step.needs for kind in kinds)]
    # A config can add any check to an audit, but cannot name its helper models.
    helpers = helper_fields(registry().all(Check).values() if is_audit else methods)
    of_helpers = fields_of(kind for kind in known if helpers and Capability.GENERATE in kind.offers)
    of_methods = fields_of(methods)
    if is_audit:  # Or --device would stand under the one check that has its own.
        of_kinds = {name for kind in kinds for name in kind.having(Trait.INCIDENTAL)}
        of_methods = {name: one for name, one in _with_every_meaning(methods).items() if name not in of_kinds}
    return {
        "Run": fields_of([run_options]),
        **_by_method(methods, of_methods),
        "Helpers of other checks": {name: one for name, one in helpers.items() if name not in of_methods},
        "Shipping steps": fields_of(steps),
        "Opening the subject": fields_of(kinds),
        "Helper models": {name: one for name, one in of_helpers.items() if Trait.OF_SUBJECT not in one.metadata},
    }


def with_flags(
    command: Callable[..., int], groups: Mapping[str, Mapping[str, FieldInfo]], hidden: Iterable[str] = ()
) -> Callable[..., int]:
    """Gives `command` a signature for cyclopts: a subject, and a flag for each field. It gets only the flags given."""
    parameters = {"subject": inspect.Parameter("subject", inspect.Parameter.POSITIONAL_ONLY, annotation=_SUBJECT)}
    for place, (heading, fields) in enumerate(groups.items()):
        group = Group(heading, sort_key=place)
        for name in fields:
            annotation = _flag([other[name] for other in groups.values() if name in other], group)
            parameters.setdefault(
                name, inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
    for name in hidden:
        del parameters[name]
    command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    command.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return command


def _by_method(methods: list[Any], fields: dict[str, FieldInfo]) -> dict[str, Mapping[str, FieldInfo]]:
    """An option that several methods have stands under the first."""
    left = dict(fields)
    return {
        f"The {method.role} {method.name}": {name: left.pop(name) for name in method.model_fields if name in left}
        for method in methods
    }


def _with_every_meaning(checks: list[type[Check]]) -> dict[str, FieldInfo]:
    """The checks of an audit are for different subjects, so one name may mean something else to each."""
    fields = fields_of(checks)
    for name, field in fields.items():
        owners = {check.model_fields[name].description: check for check in checks[::-1] if name in check.model_fields}
        if len(owners) > 1:
            fields[name] = copy.copy(field)
            fields[name].description = " ".join(f"[{check.name}] {text}" for text, check in reversed(owners.items()))
    return fields


def _flag(fields: list[FieldInfo], group: Group) -> Any:
    """One flag may serve several fields."""
    field = fields[0]
    text, *others = dict.fromkeys((one.description or "").replace("\n", " ") for one in fields)
    text = " Or: ".join([text, *(other for other in others if other not in text)])
    if get_origin(field.annotation) is Literal:
        text += f" One of: {', '.join(map(str, get_args(field.annotation)))}."
    is_switch = field.annotation in (bool, bool | None)
    if field.is_required():
        text += " Required."
    elif field.default not in (None, (), "auto") and not is_switch:
        shown = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
        text += f" Default: {shown}."
    shape = bool if is_switch else list[str] if any(get_origin(one.annotation) is tuple for one in fields) else str
    negative = None if is_switch and field.default is not False else ()
    shown_as = Parameter(help=text, group=group, negative=negative, show_default=False, metavar=_metavar(field))
    return Annotated[shape | None, shown_as]


def _metavar(field: FieldInfo) -> str:
    """Every value arrives as text, so its own type must say what is meant."""
    if all(mark in field.metadata for mark in get_args(Source)[1:]):
        return "PATH"
    types = _plain_types(field.annotation) - {NoneType}
    return "N" if types == {int} else "X" if types == {float} else "PATH" if types == {Path} else "VALUE"


def _plain_types(annotation: Any) -> set[Any]:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        is_converted = any(isinstance(mark, BeforeValidator) for mark in parts)  # As 8GB is to a number of bytes.
        return {str} if is_converted else _plain_types(parts[0])
    return set().union(*map(_plain_types, parts)) if origin in (Union, UnionType) else {annotation}
