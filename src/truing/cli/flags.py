"""Turns settings into a command's flags. Values stay text here; the settings validate them, as they do for Python."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from cyclopts import Parameter
from pydantic.fields import FieldInfo

_SUBJECT = Annotated[
    str,
    Parameter(
        help="A model (hub id, folder or GGUF file), an endpoint's URL, a table, an environment (MO-Gymnasium id or "
        ".npz), a graph (.npz, tables of nodes and edges, or OGB folder), or a repair's folder."
    ),
]


def with_flags(
    action: Callable[..., int], groups: Mapping[str, Mapping[str, FieldInfo]], hidden: Iterable[str] = ()
) -> Callable[..., int]:
    """A command that takes a subject and a flag for each field, and hands `action` the flags that were given."""

    def command(subject: str, /, **options: Any) -> int:
        return action(subject, **options)

    parameters = {"subject": inspect.Parameter("subject", inspect.Parameter.POSITIONAL_ONLY, annotation=_SUBJECT)}
    for group, fields in groups.items():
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


def _flag(fields: list[FieldInfo], group: str) -> Any:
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
    negative = None if is_switch and field.default else ()
    return Annotated[shape | None, Parameter(help=text, group=group, negative=negative, show_default=False)]
