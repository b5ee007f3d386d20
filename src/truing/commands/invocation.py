"""What the user asked of `audit`, `check` or `repair`: a subject, and options from the flags and the config."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from truing.commands.config import read_config
from truing.commands.loading import Target
from truing.commands.options import AuditOptions, CheckOptions, RepairOptions, RunOptions, own
from truing.core.components import Check, Component, Repair

Command = Literal["audit", "check", "repair"]
_RUN_OPTIONS: dict[Command, type[RunOptions]] = {"audit": AuditOptions, "check": CheckOptions, "repair": RepairOptions}


class Invocation:
    def __init__(
        self,
        command: Command,
        subject: Any,
        options: Mapping[str, Any],
        checks: Sequence[type[Check]] = (),
        repair: type[Repair] | None = None,
    ) -> None:
        self.command = command
        self.subject = subject
        self.checks = checks
        """Empty for an audit, whose subject decides them."""
        self.repair = repair
        # Several steps or checks may read one input, and a generator gives its rows only once.
        self.given = {
            name: list(value) if isinstance(value, Iterator) else value
            for name, value in options.items()
            if value is not None
        }
        self.target = Target.taken_from(subject, self.given, [check.name for check in checks])
        self.config = read_config(self.given.get("config"))
        self.options = self.config.options | self.given
        run_options = _RUN_OPTIONS[command]
        self.run = run_options.parse(own(run_options, self.options))

    @property
    def original(self) -> Any:
        return self.run.original if isinstance(self.run, CheckOptions) else None

    def options_of(self, method: type[Component]) -> dict[str, Any]:
        """An option given directly wins over a check's table in the config, which wins over the config's top level."""
        return own(method, self.config.options_of(method) | self.given)
