"""`truing.toml`: options for every run, and a table for each check with its own options and limits."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from truing.catalog import registry
from truing.commands.options import AuditOptions, surroundings, usual_checks
from truing.core.components import Check, Component
from truing.core.errors import InputError, Problems, suggest
from truing.core.findings import FORMAT, Limit
from truing.core.settings import Settings, Trait
from truing.data.structured import read_toml

DEFAULT_NAME = "truing.toml"


@dataclass(frozen=True)
class Config:
    path: Path | None = None
    options: dict[str, Any] = field(default_factory=dict)
    checks: dict[str, dict[str, Any]] = field(default_factory=dict)
    limits: dict[str, dict[str, Limit]] = field(default_factory=dict)

    def options_of(self, owner: type[Component]) -> dict[str, Any]:
        shared = owner.having(Trait.SHARED)
        borrowed = {name: value for table in self.checks.values() for name, value in table.items() if name in shared}
        return borrowed | self.options | self.checks.get(owner.name, {})


def read_config(source: Any) -> Config:
    """Reads the named file, or else `truing.toml` if the current folder has one. A dict may stand for the file."""
    if isinstance(source, dict):
        return _Reader("config", Path()).read(source, None)
    if source is None and not Path(DEFAULT_NAME).is_file():
        return Config()
    if not isinstance(source, str | Path | None):
        raise InputError(f"--config takes the path of a TOML file, and got a {type(source).__name__}.")
    path = Path(source or DEFAULT_NAME).expanduser()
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
            config = Config(path, self._options(table, [AuditOptions, *usual_checks(), *surroundings()], ""))
            for name, given in self._table(tables, "checks").items():
                self._problems.attempt(self._check, name.replace("_", "-"), given, config)
        return config

    def _check(self, name: str, given: Any, config: Config) -> None:
        known = registry().all(Check)
        if name not in known:
            raise InputError(f"{self._name}, [checks.{name}]: there is no such check. {suggest(name, known)}")
        table = self._table(given, f"checks.{name}")
        limits = self._table(table.pop("limits", {}), f"checks.{name}.limits")
        config.checks[name] = self._options(table, [known[name]], f"checks.{name}.")
        config.limits[name] = {}
        for metric, bounds in limits.items():
            place = f"{self._name}, checks.{name}.limits.{metric}"
            if metric not in known[name].metrics:
                self._problems.add(f"{place}: {name} has no such metric. {suggest(metric, known[name].metrics)}")
                continue
            try:
                limit = config.limits[name][metric] = Limit.model_validate(bounds)
            except ValidationError:
                self._problems.add(
                    f"{place} cannot be {bounds!r:.60}. Write a range: {{ max = 0.2 }} or {{ min = 0.5 }}."
                )
                continue
            if known[name].metrics[metric].unit != "number" and max(limit.min or 0, limit.max or 0) > 1:
                self._problems.add(f"{place} is a share from 0 to 1. Write 20% as 0.2.")

    def _options(self, table: dict[str, Any], owners: list[type[Settings]], prefix: str) -> dict[str, Any]:
        allowed = {name: owner for owner in owners for name in owner.model_fields}
        options = {}
        for name, value in table.items():
            place = f"{self._name}, {prefix}{name}"
            owner = allowed.get(name)
            if isinstance(value, dict) and not prefix and name.replace("_", "-") in registry().all(Check):
                self._problems.add(f"{place}: a check's table is headed [checks.{name.replace('_', '-')}].")
            elif owner is None:
                self._problems.add(f"{place}: there is no such option. {suggest(name, allowed)}")
            elif name in owner.having(Trait.NOT_IN_CONFIG):
                self._problems.add(f"{place} cannot come from a config file. Give it on the command line.")
            else:
                is_path = name in owner.having(Trait.SOURCE) and isinstance(value, str)
                options[name] = self._folder / Path(value.replace("\\", "/")).expanduser() if is_path else value
                self._problems.attempt(owner.check_field, name, options[name], place)
        return options

    def _table(self, value: Any, place: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise InputError(f"{self._name}, {place} must be a table, headed [{place}].")
        return {str(key).strip().lower().replace("-", "_"): entry for key, entry in value.items()}
