"""Frozen, typed settings. Flags, config keys, keyword arguments and reference pages all derive from them."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)

from truing.core.errors import InputError, suggest
from truing.core.files import user_path
from truing.core.wording import flag

IN_PYTHON = "(given in Python)"


class Trait(Enum):
    INCIDENTAL = auto()
    """Changes how the work is done and not its result, so it is no part of a run's identity."""
    SOURCE = auto()
    """Names an input. What counts for a run's identity is its content, not its name."""
    SHARED = auto()
    """Given in one check's table, it holds for the other checks that have it too, unless they have their own."""
    NOT_IN_CONFIG = auto()
    """Must come from the person running the command, since a config file has to be safe to receive."""
    OF_SUBJECT = auto()
    """Holds for the subject, and not for an original or a helper of the same kind."""


def _as_source(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return user_path(value)
    if isinstance(value, int | float):
        raise ValueError("give the path of a file")
    return value


Source = Annotated[Any, AfterValidator(_as_source), Trait.SOURCE]
"""A file's path or, from Python, what the file would hold."""
Helper = Annotated[Any, Trait.SOURCE, Trait.NOT_IN_CONFIG]
"""A second model, in any form that a subject takes. A config file cannot name one, as that may reach the network."""


def comma_separated(value: Any) -> tuple[str, ...]:
    """The parts of "1,2", of a flag that was repeated, of a list or a range, or of one number."""
    given = value if isinstance(value, list | tuple | range) else [value]
    return tuple(part.strip() for one in given for part in str(one).split(",") if part.strip())


def _as_names(value: Any) -> Any:
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list | tuple):
        raise ValueError("give the names, separated by commas")
    # A flag arrives as a list of one. In a longer list, a name may hold a comma.
    names = str(parts[0]).split(",") if len(parts) == 1 else map(str, parts)
    return tuple(name.strip() for name in names if name.strip())


Names = Annotated[tuple[str, ...], BeforeValidator(_as_names)]


def _as_bytes(value: Any) -> Any:
    """A text needs its unit, since nobody means 8 bytes by 8."""
    if isinstance(value, int):
        return value
    text = str(value).strip()
    with suppress(ValidationError):
        if text[-1:].isalpha():
            return int(TypeAdapter(ByteSize).validate_python(text))
    raise ValueError("give a size with its unit, as in 500MB, 8GB or 16GiB")


Bytes = Annotated[int, Field(ge=1), BeforeValidator(_as_bytes)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Validates `options` and reports every fault at once."""
        try:
            return cls.model_validate(dict(options))
        except ValidationError as error:
            raise InputError("\n".join(cls._explain(fault, flag) for fault in error.errors())) from None

    @classmethod
    def check_field(cls, name: str, value: Any, place: str) -> None:
        """Validates one option by itself, so that its fault can be named by its place in a file."""
        try:
            cls.model_validate({name: value})
        except ValidationError as error:
            for fault in error.errors():
                if fault["loc"][:1] == (name,):
                    raise InputError(cls._explain(fault, lambda _: place)) from None

    @classmethod
    def having(cls, trait: Trait) -> set[str]:
        return {name for name, field in cls.model_fields.items() if trait in field.metadata}

    def refuse_idle(self, names: Iterable[str], needed: str) -> None:
        """For a validator: these options would do nothing without `needed`, so none of them may have been given."""
        if idle := [name for name in names if name in self.model_fields_set]:
            raise ValueError(f"{flag(idle[0])} is for {needed}. Add that, or drop the option")

    def identity(self, *, with_defaults: bool = False) -> dict[str, Any]:
        """Defaults are left out, so that a stored run still continues in a release that has more options."""
        left_out = self.having(Trait.INCIDENTAL) | self.having(Trait.SOURCE)
        return self.model_dump(mode="json", exclude=left_out, exclude_defaults=not with_defaults)

    def stored(self) -> dict[str, Any]:
        """The settings as JSON. Inputs appear by name, never by content, which may be private."""
        sources = self.having(Trait.SOURCE)
        return self.model_dump(mode="json", exclude=sources) | {
            name: source_name(getattr(self, name)) for name in sorted(sources)
        }

    @classmethod
    def _explain(cls, fault: Mapping[str, Any], spell: Callable[[str], str]) -> str:
        reason = fault["msg"].removeprefix("Value error, ").rstrip(".")
        if not fault["loc"]:
            return f"{reason}."
        name = str(fault["loc"][0])
        if fault["type"] == "missing":
            return f"{spell(name)} is required. {cls.model_fields[name].description or ''}".strip()
        if fault["type"] == "extra_forbidden":
            return f"{spell(name)} is not an option. {suggest(name, cls.model_fields)}"
        return f"{spell(name)} cannot be {fault['input']!r:.80}: {reason[:1].lower()}{reason[1:]}."


def source_name(source: Any) -> str | None:
    if source is None:
        return None
    return str(source) if isinstance(source, str | Path) else IN_PYTHON
