"""The options of all built-in methods as one set of settings, for the `forget` repair. Imports no torch."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, create_model
from pydantic.fields import FieldInfo

from truing.core.settings import Settings, Trait
from truing.core.wording import listed
from truing.unlearning.methods import settings

Fields = Mapping[str, FieldInfo]
"""One option's field in each method that takes it, by the method's name."""


def _options() -> dict[str, Any]:
    fields: dict[str, dict[str, FieldInfo]] = defaultdict(dict)
    for method in vars(settings).values():
        if isinstance(method, type) and issubclass(method, settings.Unlearning) and "name" in vars(method):
            for option, field in method.model_fields.items():
                fields[option][method.name] = field
    return {option: _optional(own) for option, own in fields.items()}


def _optional(fields: Fields) -> tuple[Any, Any]:
    """None leaves each method its own default. Methods that share an option must agree on its type."""
    first = next(iter(fields.values()))
    traits = [mark for mark in first.metadata if isinstance(mark, Trait)]
    rules = [mark for mark in first.metadata if not isinstance(mark, Trait)]
    shape: Any = Annotated[first.annotation, *rules] if rules else first.annotation
    shape = Annotated[shape | None, *traits] if traits else shape | None
    return shape, Field(None, description=_description(fields))


def _description(fields: Fields) -> str:
    meanings: dict[str, dict[str, Any]] = defaultdict(dict)
    for method, field in fields.items():
        meanings[field.description or ""][method] = field.default
    return " ".join(
        f"For {listed(list(defaults))}: {text[:1].lower()}{text[1:]}{_defaults(defaults)}"
        for text, defaults in meanings.items()
    )


def _defaults(defaults: Mapping[str, Any]) -> str:
    first = next(iter(defaults.values()))
    if first is None or first is False:
        return ""
    others = [f"{default:g} for {method}" for method, default in defaults.items() if default != first]
    return f" Default: {first:g}{f', but {listed(others)}' if others else ''}."


if TYPE_CHECKING:

    class MethodOptions(Settings):
        """Its fields are only read by name."""

else:
    MethodOptions = create_model("MethodOptions", __base__=Settings, **_options())
