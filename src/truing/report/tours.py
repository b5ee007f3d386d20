"""The results of `truing demo`, as the terminal and the HTML page show them."""

from collections.abc import Sequence
from dataclasses import dataclass

from truing.core.findings import Example, Finding, Metric, Report
from truing.core.wording import count
from truing.report import layout


@dataclass(frozen=True)
class CommandResult:
    """One command of a stop. It has no report if it was left out, or ended in an error."""

    purpose: str
    command: str
    run: str
    """Its folder, within the stop's."""
    report: Report | None = None
    surprise: str | None = None
    left_out: str | None = None

    @property
    def findings(self) -> list[Finding]:
        """The deciding findings, without the `info` ones if any other has a verdict."""
        deciding = [finding for finding in self.report.findings if finding.decides] if self.report else []
        return [finding for finding in deciding if finding.verdict != "info"] or deciding

    @property
    def example(self) -> Example | None:
        return next((shown for found in self.findings if found.verdict == "fail" for shown in found.examples), None)


@dataclass(frozen=True)
class StopResult:
    name: str
    title: str
    story: str
    methods: Sequence[str]
    plotted: tuple[str, str]
    ending: str
    caveat: str
    legs: Sequence[CommandResult] = ()
    left_out: str | None = None

    @property
    def surprise(self) -> str | None:
        return next((leg.surprise for leg in self.legs if leg.surprise), None)

    @property
    def went_as_planned(self) -> bool:
        return not (self.left_out or self.surprise)

    @property
    def outcome(self) -> str:
        return "left out" if self.left_out else "not as planned" if self.surprise else self.ending

    @property
    def tone(self) -> str:
        """The verdict whose colour it takes. Only a stop that ends in a verified repair is green."""
        if not self.went_as_planned:
            return "fail" if self.surprise else "skipped"
        last = [leg.report for leg in self.legs if leg.report][-1]
        return "pass" if last.repair and last.verdict == "pass" else "info"

    @property
    def plotted_metrics(self) -> dict[str, Metric]:
        """The plotted metric in each run and state."""
        check, name = self.plotted
        return {
            f"{leg.run}: {layout.variant_name(finding)}": finding.metrics[name]
            for leg in self.legs
            for finding in (leg.report.findings if leg.report else ())
            if finding.check == check and name in finding.metrics and finding.metrics[name].value is not None
        }


def headline(visits: Sequence[StopResult]) -> str:
    made = [visit for visit in visits if not visit.left_out]
    missed = sum(bool(visit.surprise) for visit in made)
    result = f"{missed} of {count(len(made), 'stop')} did not go" if missed else f"{count(len(made), 'stop')} went"
    left_out = len(visits) - len(made) + sum(bool(leg.left_out) for visit in made for leg in visit.legs)
    return f"{result} as planned." + (f" Missing extras left out {count(left_out, 'part')}." if left_out else "")
