"""What a stop of the tour is: files to write, commands to run on them, and what each should show."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from truing.core.comparison import outcome
from truing.core.findings import Report, Verdict
from truing.core.wording import listed
from truing.run.command_line import command_line

Maker = Callable[[Path], object]


@dataclass(frozen=True)
class Command:
    purpose: str
    verb: Literal["check", "repair"]
    name: str
    subject: str
    options: Mapping[str, Any]
    """As keyword arguments. Paths are relative to the stop's folder, and `out` names the run."""
    expects: Sequence[Verdict]
    saying: str = ""
    """Words that a summary must hold, so that a failure counts only if it is the planted one."""
    gaining: str = ""
    """A metric that a repair must clearly improve, where it cannot reach a pass."""
    needs: Sequence[str] = ()
    """Modules that an extra brings. Without them the stop goes on to its next command."""

    @property
    def line(self) -> str:
        return command_line([self.verb, self.name, self.subject], self.options)

    def surprise(self, report: Report) -> str | None:
        """How the run departed from the plan, if it did."""
        deciding = [finding for finding in report.findings if finding.decides]
        if report.verdict not in self.expects:
            return f"The verdict is {report.verdict}, and the plan was {listed(self.expects, ' or ')}."
        if not any(self.saying in finding.summary for finding in deciding):
            return f"No finding says {self.saying!r}, and the plan was that one would."
        measured = (finding for finding in deciding if self.gaining in finding.metrics)
        moves = (outcome(finding.metrics[self.gaining], finding.changes.get(self.gaining)) for finding in measured)
        if self.gaining and "better" not in moves:
            return f"{self.gaining} shows no clear gain, and the plan was that it would."
        return None


@dataclass(frozen=True)
class Stop:
    name: str
    """That of a check or repair, and of the stop's folder."""
    title: str
    story: str
    files: Mapping[str, Maker]
    """For each file or folder, what writes it at a given path."""
    commands: Sequence[Command]
    plotted: tuple[str, str]
    """The check and the metric to plot."""
    ending: str = "found and repaired"
    caveat: str = ""
    """What this stop cannot show."""
    needs: Sequence[str] = ()
    """Modules that an extra brings. Without them the stop is left out."""

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(command.name for command in self.commands))


def check(
    purpose: str, name: str, subject: str, options: Mapping[str, Any], out: str = "found", **plan: Any
) -> Command:
    """It should fail, unless the plan `expects` otherwise."""
    return Command(purpose, "check", name, subject, {**options, "out": out}, plan.pop("expects", ["fail"]), **plan)


def repair(
    purpose: str, name: str, subject: str, options: Mapping[str, Any], out: str = "fixed", **plan: Any
) -> Command:
    """It should pass, unless the plan `expects` otherwise."""
    return Command(purpose, "repair", name, subject, {**options, "out": out}, plan.pop("expects", ["pass"]), **plan)
