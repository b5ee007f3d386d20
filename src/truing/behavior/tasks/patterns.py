"""Regular expressions and JSON schemas from the user's file, which must neither hang a run nor reach the network."""

import math
import re
from collections.abc import Iterator
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema
import regex

from truing.core.errors import first_line

_SECONDS = 1.0
_MAX_REPEATS = 100_000  # Compiling writes out the least number of each, and no time limit covers that.
_VALUES = ("const", "enum", "default", "examples")


def check_pattern(pattern: str) -> None:
    of_groups, of_letters = (
        [int(n[:7]) or 1 for n in re.findall(rf"{end}\{{(\d+)", pattern)] for end in (r"\)", "[^)]")
    )
    if math.prod(of_groups) * max(of_letters, default=1) > _MAX_REPEATS:
        raise ValueError("its pattern repeats too much. Lower the counts in its braces.")
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"its pattern is invalid ({first_line(error)}). Mend it.") from None


def search(pattern: str, text: str) -> bool:
    """Raises `TimeoutError`."""
    return regex.search(pattern, text, timeout=_SECONDS) is not None


def check_schema(schema: Any) -> None:
    if not isinstance(schema, dict):
        raise ValueError('its schema is no JSON object. Write it as in {"type": "object", "required": ["id"]}.')
    try:
        _class_for(schema).check_schema(schema, format_checker=None)
    except jsonschema.SchemaError as error:
        raise ValueError(f"its schema is invalid ({first_line(error)}). Mend it.") from None
    if not schema.keys() & _class_for(schema).VALIDATORS:
        raise ValueError('its schema constrains nothing. Write it as in {"type": "object", "required": ["id"]}.')
    root = referencing.Registry().resolver_with_root(referencing.jsonschema.DRAFT202012.create_resource(schema))
    for part in _objects(schema, skipping=_VALUES):
        for pattern in (part.get("pattern"), *_as_dict(part.get("patternProperties"))):
            if isinstance(pattern, str):
                check_pattern(pattern)
        if isinstance(target := part.get("$ref"), str):
            try:
                root.lookup(target)
            except referencing.exceptions.Unresolvable:
                raise ValueError(f"its schema refers to {target}, which it lacks. Put that under $defs.") from None
    try:
        schema_fault(schema, None)
    except TimeoutError:
        raise ValueError("its schema refers to itself without end. Mend its $ref.") from None


def schema_fault(schema: dict[str, Any], value: Any) -> str | None:
    """Raises `TimeoutError`."""

    def pattern(_: Any, expected: str, instance: Any, __: Any) -> Iterator[jsonschema.ValidationError]:
        if isinstance(instance, str) and not search(expected, instance):
            yield jsonschema.ValidationError(f"{instance!r} does not match {expected!r}")

    keys = {key for part in _objects(value) for key in part}
    validator = jsonschema.validators.extend(_class_for(schema), {"pattern": pattern})
    try:
        errors = validator(_without_patterns(schema, keys), registry=referencing.Registry()).iter_errors(value)
        error = jsonschema.exceptions.best_match(errors)
    except (RecursionError, referencing.exceptions.Unresolvable):
        raise TimeoutError from None
    return error and f"{error.json_path}: {error.message:.200}"


def _class_for(schema: dict[str, Any]) -> Any:
    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


def _without_patterns(schema: Any, keys: set[str]) -> Any:
    """jsonschema would match `patternProperties` with no time limit, so the keys that match are written out.

    It would also go back to its own class for a part that names its `$schema`.
    """
    if not isinstance(schema, dict):
        return [_without_patterns(part, keys) for part in schema] if isinstance(schema, list) else schema
    parts = {name: part for name, part in schema.items() if not (name == "$schema" and isinstance(part, str))}
    parts = {name: part if name in _VALUES else _without_patterns(part, keys) for name, part in parts.items()}
    for pattern, inner in _as_dict(parts.pop("patternProperties", None)).items():
        known = _as_dict(parts.get("properties"))
        parts["properties"] = known | {
            key: {"allOf": [known.get(key, {}), inner]} for key in keys if search(pattern, key)
        }
    return parts


def _objects(value: Any, skipping: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = [part for name, part in value.items() if name not in skipping]
    for part in value if isinstance(value, list) else ():
        yield from _objects(part, skipping)


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
