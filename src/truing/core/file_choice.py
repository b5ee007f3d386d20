"""Choosing among the audited files of one model: the smallest that passes."""

from collections.abc import Sequence
from pathlib import Path

from truing.core.findings import SHIPPED, Finding, Report, Verdict, worst
from truing.core.fingerprints import fingerprint
from truing.core.leaderboard import FileChoice, ShippedFile
from truing.core.wording import listed, size

_METRICS = ("kl_divergence", "overturned_rate", "regression_rate")
_DECIDING_OPTIONS = ("limits", "expect_changes", "reply_tokens", "task_tokens")
_RUNS_THE_MODEL = ("drift", "tasks")


def choose_file(reports: Sequence[Report]) -> FileChoice | None:
    """None unless the runs are audits with one --original, or runs of `quantize` on it."""
    if not all(map(_findings, reports)) or len({(one.original or one.subject)["fingerprint"] for one in reports}) > 1:
        return None
    runs: dict[str | None, list[Report]] = {}
    for report in reports:
        runs.setdefault(report.artefact.fingerprint if report.artefact else report.subject["fingerprint"], []).append(
            report
        )
    if len(runs) < 2:
        return None
    files = sorted(map(_file, runs.values()), key=lambda file: (file.bytes is None, file.bytes))
    passing = [file for file in files if file.verdict == "pass"]
    best = None
    if len({fingerprint(sorted({_gate(one) for one in own})) for own in runs.values()}) > 1:
        says = "They were held to different checks, inputs or limits, so none is chosen. Audit them all alike."
    elif not any(one.check in _RUNS_THE_MODEL for one in _findings(reports[0])):
        says = "Neither drift nor tasks ran on them, so none is chosen. Give each a whole audit."
    elif not passing:
        says = "No file passes. The repair quantize searches for one that does."
    elif any(file.bytes is None for file in passing):
        says = "A run does not hold its file's size, so none is chosen. Run its command again."
    else:
        best, says = (
            passing[0].name,
            f"The smallest that passes is {passing[0].name}, at {size(passing[0].bytes or 0)}.",
        )
        if unsettled := [one.name for one in files[: files.index(passing[0])] if one.verdict == "inconclusive"]:
            says += f" More items might let {listed(unsettled, ' or ')} pass."
    if inherited := sorted({one.check for report in reports for one in _findings(report) if one.own_verdict}):
        says += f" The original does not pass {listed(inherited)} either, which is not held against a file."
    return FileChoice(files=files, smallest_passing=best, says=says)


def _findings(report: Report) -> list[Finding]:
    if report.repair == "quantize":
        return [one for one in report.findings if one.stage == "repaired" and not one.after]
    return [one for one in report.findings if one.after == SHIPPED and not one.stage]


def _gate(report: Report) -> str:
    """What a file had to pass. A repair's own options and calibration data are no part of it."""
    ran = {one.check for one in _findings(report)}
    checks = {name: own for name, own in report.settings.get("checks", {}).items() if name in ran}
    # Inputs count by their content, and not by the names that stand among the options.
    options = [(name, [own.get(option) for option in _DECIDING_OPTIONS]) for name, own in sorted(checks.items())]
    inputs = {one["fingerprint"] for name, one in report.inputs.items() if name != "calibration"}
    return fingerprint([options, sorted(inputs)])


def _file(reports: Sequence[Report]) -> ShippedFile:
    """With the worst verdict of its runs, and the figures of the first."""
    first, artefact = reports[0], reports[0].artefact
    metrics = {name: one for found in _findings(first) for name, one in found.metrics.items() if name in _METRICS}
    own: list[Verdict] = [one.own_verdict or one.verdict for run in reports for one in _findings(run)]
    return ShippedFile(
        name=str((first.folder or Path()) / artefact.path) if artefact else first.subject["name"],
        run=str(first.folder),
        bytes=(artefact.details if artefact else first.subject).get("bytes"),
        metrics=metrics,
        verdict=worst(own),
    )
