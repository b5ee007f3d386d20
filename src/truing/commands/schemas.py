"""JSON Schemas of `truing.toml` and `report.json`. They come from the registry, so they cover plug-ins too."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BeforeValidator

from truing.catalog import registry
from truing.core.components import Check
from truing.core.findings import FORMAT, Limit, Report
from truing.core.settings import Settings, Trait
from truing.run.config import top_level_owners

Schema = dict[str, Any]
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def report_schema() -> Schema:
    return _DIALECT | Report.model_json_schema(mode="serialization") | {"title": "report.json"}


def config_schema() -> Schema:
    checks = {name: _of_check(check) for name, check in registry().all(Check).items()}
    keys = _options(top_level_owners()) | {"format": {"const": FORMAT}, "checks": _table(checks)}
    return _DIALECT | {"title": "truing.toml", "$defs": {"limit": Limit.model_json_schema()}} | _table(keys)


def _of_check(check: type[Check]) -> Schema:
    limits = {name: {"$ref": "#/$defs/limit", "description": spec.label} for name, spec in check.metrics.items()}
    tolerances = {name: {"type": "number", "minimum": 0} for name, spec in check.metrics.items() if spec.better}
    keys = _options([check]) | {"limits": _table(limits), "tolerances": _table(tolerances)}
    return _table(keys) | {"description": check.purpose()}


def _options(owners: Iterable[type[Settings]]) -> dict[str, Schema]:
    options: dict[str, Schema] = {}
    for owner in owners:
        described = owner.model_json_schema()["properties"]
        for name in (name for name in owner.model_fields if name not in owner.having(Trait.NOT_IN_CONFIG)):
            field, schema = owner.model_fields[name], described[name]
            # What a validator reads first may be written in more ways than its type tells, as "a,b" for a list.
            if any(isinstance(mark, BeforeValidator) for mark in field.metadata):
                schema = {"anyOf": [schema, {"type": ["string", "number", "array", "object"]}]}
            options.setdefault(name, schema | {"description": field.description})
    return options


def _table(keys: Mapping[str, Schema]) -> Schema:
    """The reader takes a key with hyphens or with underscores."""
    spelled = {spelling: schema for key, schema in keys.items() for spelling in _spellings(key)}
    return {"type": "object", "properties": spelled, "additionalProperties": False}


def _spellings(key: str) -> tuple[str, str]:
    return key.replace("_", "-"), key.replace("-", "_")
