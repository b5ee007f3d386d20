"""`truing.toml`: options for every run, and a table for each check with its own options and limits."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from truing.catalog import registry
from truing.core.components import Check, Component, MetricSpec, Repair
from truing.core.errors import InputError, Problems, suggest
from truing.core.files import user_path
from truing.core.findings import FORMAT, Limit
from truing.core.settings import Settings, Trait
from truing.data.structured import read_toml
from truing.run.options import AuditOptions, surroundings, usual_checks

DEFAULT_NAME = "truing.toml"
T = TypeVar("T")


@dataclass(frozen=True)
class Config:
    path: Path | None = None
    options: dict[str, Any] = field(default_factory=dict)
    checks: dict[str, dict[str, Any]] = field(default_factory=dict)
    limits: dict[str, dict[str, Limit]] = field(default_factory=dict)
    tolerances: dict[str, dict[str, float]] = field(default_factory=dict)

    def options_of(self, owner: type[Component]) -> dict[str, Any]:
        borrowed: dict[str, Any] = {}
        for check, table in self.checks.items():
            # A name that only one of the two shares means something else to the other.
            shared = owner.having(Trait.SHARED) & registry().get(Check, check).having(Trait.SHARED)
            borrowed |= {name: value for name, value in table.items() if name in shared}
        return borrowed | self.options | self.checks.get(owner.name, {})


def top_level_owners() -> list[type[Settings]]:
    return [AuditOptions, *usual_checks(), *surroundings()]


def read_config(source: Any) -> Config:
    """Reads the named file, or else `truing.toml` if the current folder has one. A dict may stand for the file."""
    if isinstance(source, dict):
        return _Reader("config", Path()).read(source, None)
    if source is None and not Path(DEFAULT_NAME).is_file():
        return Config()
    if not isinstance(source, str | Path | None):
        raise InputError(f"--config takes the path of a TOML file, and got a {type(source).__name__}.")
    path = user_path(source or DEFAULT_NAME)
    return _Reader(str(path), path.parent).read(read_toml(path), path)


class _Reader:
    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        self._folder = folder
        self._problems = Problems()

    def read(self, content: dict[str, Any], path: Path | None) -> Config:
        with self._problems:
            table = self._table(content, "")
            if (version := table.pop("format", FORMAT)) != FORMAT:
                raise InputError(
                    f"{self._name} has format {version!r}, and this version reads {FORMAT}. Upgrade truing."
                )
            tables = table.pop("checks", {})
            config = Config(path, self._options(table, top_level_owners(), ""))
            for name, given in self._table(tables, "checks").items():
                self._problems.attempt(self._check, name.replace("_", "-"), given, config)
        return config

    def _check(self, name: str, given: Any, config: Config) -> None:
        known = registry().all(Check)
        if name not in known:
            raise InputError(f"{self._name}, [checks.{name}]: there is no such check. {suggest(name, known)}")
        table = self._table(given, f"checks.{name}")
        config.limits[name] = self._by_metric(table, "limits", known[name], _limit)
        config.tolerances[name] = self._by_metric(table, "tolerances", known[name], _tolerance)
        config.checks[name] = self._options(table, [known[name]], f"checks.{name}.")

    def _by_metric(
        self, table: dict[str, Any], key: str, check: type[Check], read: Callable[[Any, MetricSpec, str], T]
    ) -> dict[str, T]:
        """Takes the table `key` out of a check's table, and reads its entry for each metric."""
        values = {}
        for metric, given in self._table(table.pop(key, {}), f"checks.{check.name}.{key}").items():
            place = f"{self._name}, checks.{check.name}.{key}.{metric}"
            if metric not in check.metrics:
                self._problems.add(f"{place}: {check.name} has no such metric. {suggest(metric, check.metrics)}")
            elif (value := self._problems.attempt(read, given, check.metrics[metric], place)) is not None:
                values[metric] = value
        return values

    def _options(self, table: dict[str, Any], owners: list[type[Settings]], prefix: str) -> dict[str, Any]:
        allowed = {name: owner for owner in owners for name in owner.model_fields}
        options = {}
        for name, value in table.items():
            place = f"{self._name}, {prefix}{name}"
            owner = allowed.get(name)
            if isinstance(value, dict) and not prefix and name.replace("_", "-") in registry().all(Check):
                self._problems.add(f"{place}: a check's table is headed [checks.{name.replace('_', '-')}].")
            elif owner is None and any(name in one.model_fields for one in registry().all(Repair).values()):
                self._problems.add(f"{place} is an option of a repair. Give it on the command line.")
            elif owner is None:
                self._problems.add(f"{place}: there is no such option. {suggest(name, allowed)}")
            elif name in owner.having(Trait.NOT_IN_CONFIG):
                self._problems.add(f"{place} cannot come from a config file. Give it on the command line.")
            else:
                is_path = name in owner.having(Trait.SOURCE) and isinstance(value, str)
                options[name] = self._folder / user_path(value.replace("\\", "/")) if is_path else value
                self._problems.attempt(owner.check_field, name, options[name], place)
        return options

    def _table(self, value: Any, place: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise InputError(f"{self._name}, {place} must be a table, headed [{place}].")
        return {str(key).strip().lower().replace("-", "_"): entry for key, entry in value.items()}


def _limit(given: Any, spec: MetricSpec, place: str) -> Limit:
    try:
        limit = Limit.model_validate(given)
    except ValidationError:
        example = "Write a range: { max = 0.2 } or { min = 0.5 }."
        raise InputError(f"{place} cannot be {given!r:.60}. {example}") from None
    _refuse_percentage(max(limit.min or 0, limit.max or 0), spec, place)
    return limit


def _tolerance(given: Any, spec: MetricSpec, place: str) -> float:
    if isinstance(given, bool) or not isinstance(given, int | float) or not 0 <= given < math.inf:
        raise InputError(f"{place} cannot be {given!r:.60}. Write by how much it may get worse, as in 0.05.")
    if spec.better is None:
        raise InputError(f"{place}: neither direction of this metric is worse. Give it a limit instead.")
    _refuse_percentage(given, spec, place)
    return float(given)


def _refuse_percentage(value: float, spec: MetricSpec, place: str) -> None:
    if spec.unit != "number" and value > 1:
        raise InputError(f"{place} is a share from 0 to 1. Write 20% as 0.2.")
