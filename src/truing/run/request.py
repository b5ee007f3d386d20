"""What the user asked of `audit`, `check` or `repair`. Every option is parsed here, and nothing is opened yet."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from truing.catalog import registry
from truing.core.components import Check, Component, Repair, SubjectKind
from truing.core.errors import Problems
from truing.core.findings import Limit
from truing.core.settings import Settings
from truing.models.export.settings import ExportingRepair
from truing.run.config import read_config
from truing.run.loading import find_subject, refuse_reopening
from truing.run.options import AuditOptions, CheckOptions, RepairOptions, RunOptions, own, refuse_unused
from truing.run.pipelines import parse_pipelines

Command = Literal["audit", "check", "repair"]
_RUN_OPTIONS: dict[Command, type[RunOptions]] = {"audit": AuditOptions, "check": CheckOptions, "repair": RepairOptions}


@dataclass(frozen=True)
class ConfiguredCheck:
    settings: Check
    limits: Mapping[str, Limit] = field(default_factory=dict)
    by_name: bool = True
    """False for one of an audit's usual checks, which is skipped where it does not apply."""
    tolerances: Mapping[str, float] = field(default_factory=dict)
    """By how much each metric may be worse than in the baseline."""


class Request:
    def __init__(
        self,
        command: Command,
        subject: Any,
        options: Mapping[str, Any],
        checks: Sequence[type[Check]] = (),
        repair: type[Repair] | None = None,
    ) -> None:
        """An audit names no `checks`, since its subject decides them."""
        self.command, self.subject, self._compresses = command, subject, bool(repair and repair.compresses)
        # Several steps or checks may read one input, and a generator gives its rows only once.
        self.given = {
            name: list(value) if isinstance(value, Iterator) else value
            for name, value in options.items()
            if value is not None
        }
        self.target, self.kind = find_subject(subject, self.given, [check.name for check in checks])
        self.config = read_config(self.given.get("config"))
        self.options = self.config.options | self.given
        if self._compresses and "after" not in self.given:  # A config's steps predict the file that this one writes.
            self.options.pop("after", None)
        self.run = _RUN_OPTIONS[command].parse(own(_RUN_OPTIONS[command], self.options))
        self.original: Any = self.run.original if isinstance(self.run, CheckOptions) else None
        self.pipelines = parse_pipelines(self.run.after, registry())
        checks = checks or self._audit_checks()
        if repair:
            checks = self._repair_checks(repair, checks)
        steps = dict.fromkeys(one.step for pipeline in self.pipelines for one in pipeline.steps)
        self._owners: list[type[Settings]] = [type(self.run), *checks, *steps, *filter(None, [repair])]
        self.refuse_unused_options(list(registry().all(SubjectKind).values()))
        refuse_reopening(self.target, self.kind, self.given)
        with Problems() as problems:
            self.checks = [found for check in checks if (found := problems.attempt(self._configure, check))]
            parsed = [problems.attempt(step.parse, own(step, self.options)) for step in steps]
            self.steps = {settings.name: settings for settings in parsed if settings}
            self.repair = problems.attempt(repair.parse, self._options_of(repair)) if repair else None

    def drop(self, check: type[Check]) -> None:
        """A check that will not run after all reads no options."""
        self._owners.remove(check)

    def refuse_unused_options(self, kinds: Sequence[type[SubjectKind]]) -> None:
        refuse_unused(self.given, [*self._owners, *kinds])

    def _options_of(self, method: type[Component]) -> dict[str, Any]:
        """An option given directly wins over a check's table in the config, which wins over the config's top level."""
        return own(method, self.config.options_of(method) | self.given)

    def _audit_checks(self) -> list[type[Check]]:
        usual = [registry().get(Check, name) for name in (self.kind.usual_checks if self.kind else ())]
        if len(usual) > 1:
            usual = [check for check in usual if not check.enabled_by or self.options.keys() & check.enabled_by]
        return list(dict.fromkeys([*usual, *(registry().get(Check, name) for name in self.config.checks)]))

    def _repair_checks(self, repair: type[Repair], own: Sequence[type[Check]]) -> list[type[Check]]:
        is_exported = issubclass(repair, ExportingRepair) and "export" in self.options
        first = [registry().get(Check, "conversion")] * (is_exported or repair.compresses)
        configured = [registry().get(Check, name) for name in self.config.checks if repair.compresses]
        return list(dict.fromkeys([*first, *own, *configured]))

    def _configure(self, check: type[Check]) -> ConfiguredCheck:
        options = self._options_of(check)
        if self.command == "repair" and (self._compresses or check.compares_files):
            options.pop("expect_changes", None)  # A config may say so of a fine-tune, and never of a conversion.
        return ConfiguredCheck(
            settings=check.parse(options),
            limits=self.config.limits.get(check.name, {}),
            by_name=not (self.command == "audit" or self._compresses) or check.name in self.config.checks,
            tolerances=self.config.tolerances.get(check.name, {}),
        )
