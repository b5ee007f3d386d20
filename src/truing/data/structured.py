"""JSON, JSON Lines and TOML, within a limit on nesting."""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from truing.core.errors import InputError
from truing.data.files import MEGABYTE, read_text

MAX_NESTING = 32
MAX_TOML_BYTES = 5 * MEGABYTE

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_BETWEEN_PARTS = re.compile(r"[\s,:]*")
# tomllib takes quadratic time over a key of thousands of dotted parts, so such a key never reaches it.
_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){200}""")


def json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level value with the line that it starts on: one for JSON, many for JSON Lines."""
    decoder = json.JSONDecoder()
    position = counted = 0
    line = 1
    while (position := _skip_gap(text, position)) < len(text):
        line += text.count("\n", counted, position)
        counted = position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # In JSON Lines, a row that is cut short is only noticed on the next one.
            where = line if path.suffix.lower() == ".jsonl" else error.lineno
            reason = error.msg.removesuffix(" at").removesuffix(" starting").lower()
            raise InputError(f"{path}, line {where}: not valid JSON ({reason}). Mend or remove that line.") from None
        except RecursionError:
            raise _too_deep(f"{path}, line {line}") from None
        except ValueError:
            raise InputError(f"{path}, line {line}: a number is too long to read. Put it in quotes.") from None
        _refuse_deep(value, f"{path}, line {line}")
        yield line, value


def json_in_cell(value: Any) -> Any:
    """Parses a string as JSON, as a spreadsheet holds a list. None if it is invalid; other values pass through."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def json_spans(text: str, start: int = 0) -> Iterator[tuple[int, int]]:
    """Where each value of valid JSON lies, from `start` to the end of its container. A key counts as a value."""
    decoder = json.JSONDecoder()
    while (start := _skip_gap(text, start, _BETWEEN_PARTS)) < len(text) and text[start] not in "]}":
        end = decoder.raw_decode(text, start)[1]
        yield start, end
        start = end


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, largest=MAX_TOML_BYTES)
    if _LONG_DOTTED_KEY.search(text):
        raise _too_deep(str(path))
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise _too_deep(str(path)) from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}. {_toml_hint(text, str(error))}") from None
    _refuse_deep(table, str(path))
    return table


def _toml_hint(text: str, complaint: str) -> str:
    place = re.search(r"at line (\d+)", complaint)
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if re.search("[\u201c\u201d\u2018\u2019]", line):
        return 'Use straight quotes (") around text, not curly ones.'
    if "\u00a0" in line:
        return "That line has a no-break space, as pasted text often does. Type its spaces again."
    if "\\" in line:
        return "Write a path with forward slashes, or inside 'single quotes'."
    return 'Text goes in quotes and lists in brackets, as in: key = ["one", "two"]'


def _skip_gap(text: str, position: int, between: re.Pattern[str] = _BETWEEN_VALUES) -> int:
    gap = between.match(text, position)
    return gap.end() if gap else position


def _refuse_deep(value: Any, place: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [part for part in level if isinstance(part, dict | list)]
        if not containers:
            return
        level = [child for part in containers for child in (part.values() if isinstance(part, dict) else part)]
    raise _too_deep(place)


def _too_deep(place: str) -> InputError:
    return InputError(f"{place}: values are nested more than {MAX_NESTING} deep, which is the limit. Flatten them.")
