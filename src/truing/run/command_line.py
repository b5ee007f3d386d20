"""Writing options as a shell command that a user can paste."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from truing.core.escaping import on_one_line
from truing.core.settings import IN_PYTHON
from truing.core.wording import flag


def command_line(words: Sequence[str], options: Mapping[str, Any]) -> str:
    flags = [word for name, value in options.items() for word in _as_flags(name, value)]
    return shlex.join(["truing", *words, *flags])


def _as_flags(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, bool):
        yield flag(name if value else f"no_{name}")
    elif isinstance(value, list | tuple):
        for part in [",".join(value)] if name == "after" and value else value:
            yield from _as_flags(name, part)
    elif value is not None:
        word = as_word(value, name.upper())
        yield from [f"{flag(name)}={word}"] if word.startswith("-") else [flag(name), word]


def as_word(value: Any, placeholder: str) -> str:
    """A report shows control characters written out, and a command with those would name something else."""
    is_writable = isinstance(value, str | Path | int | float) and value != IN_PYTHON
    return str(value) if is_writable and on_one_line(str(value)) == str(value) else placeholder
