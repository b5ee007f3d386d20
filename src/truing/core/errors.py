"""Errors that the user can fix, and the wording that they share."""

import difflib
from collections.abc import Callable, Iterable
from typing import Self, TypeVar

T = TypeVar("T")
_MAX_CHOICES = 100


class InputError(ValueError):
    """Bad input. The message names the file, the place and the fix."""


class NotApplicable(InputError):
    """A check cannot run on what it was given. An audit skips it, unless the user asked for it by name."""


class Problems:
    """Collects input errors and raises them together, so that one run reports them all."""

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}

    def add(self, message: str) -> None:
        self._messages[message] = None

    def attempt(self, action: Callable[..., T], *arguments: object) -> T | None:
        try:
            return action(*arguments)
        except InputError as error:
            self.add(str(error))
            return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self._messages:
            raise InputError("\n".join(self._messages))


def suggest(given: str, known: Iterable[str]) -> str:
    """The end of an error message: the nearest known name, if there is one, then all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(given, names, n=1)
    nearest = nearest or [name for name in names if len(given) > 3 and given.casefold() in name.casefold()]
    hint = f"Did you mean {nearest[0]}? " if nearest else ""
    more = f" and {len(names) - _MAX_CHOICES:,} more" * (len(names) > _MAX_CHOICES)
    return f"{hint}Choose from: {', '.join(names[:_MAX_CHOICES])}{more}."


def first_line(error: BaseException) -> str:
    """What another library's error says, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(". ") if lines else type(error).__name__
