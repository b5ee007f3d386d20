"""What all report formats share: the headline, the next steps, the grid of checks, and number formatting."""

from dataclasses import dataclass
from typing import Any

from truing.core.findings import SHIPPED, Export, Finding, Metric, Quantity, Report
from truing.core.wording import Unit, count, listed, number, size


@dataclass(frozen=True)
class Action:
    """One piece of advice, with every finding that gives it."""

    about: str
    advice: str
    command: str = ""


def variant_name(finding: Finding) -> str:
    """Which variant of the subject a finding is about, as in "repaired, int4"."""
    stage, after = finding.stage, finding.after
    if after == SHIPPED:
        return "shipped file"
    if stage:
        return f"{stage}, {after}" if after else stage
    return after or "unchanged"


def title(finding: Finding) -> str:
    if finding.verdict == "skipped":
        return finding.check
    return f"{finding.check} ({variant_name(finding)})"


def by_check(report: Report) -> dict[str, list[Finding]]:
    groups: dict[str, list[Finding]] = {}
    for finding in report.findings:
        groups.setdefault(finding.check, []).append(finding)
    return groups


def columns(report: Report) -> list[Finding]:
    """One finding for each variant of the subject that was measured."""
    measured = {(one.stage, one.after): one for one in report.findings if one.verdict != "skipped"}
    return sorted(measured.values(), key=lambda one: one.after == SHIPPED and not one.stage)


def cells(findings: list[Finding], columns: list[Finding]) -> list[Finding | None]:
    """One check's row of the grid. A check that compares files has no finding after a step."""
    by_variant = {(one.stage, one.after): one for one in findings if one.verdict != "skipped"}
    return [by_variant.get((one.stage, one.after)) for one in columns] if by_variant else [*findings]


def concerns(report: Report) -> list[Finding]:
    """The findings that keep the run from passing, failures first."""
    deciding = [finding for finding in report.findings if finding.decides]
    return [finding for verdict in ("fail", "inconclusive") for finding in deciding if finding.verdict == verdict]


def _recommending(report: Report) -> Finding | None:
    """Where an original was measured too, the subject's finding is the later one."""
    return next((finding for finding in reversed(report.findings) if finding.recommendation), None)


def headline(report: Report) -> str:
    verdicts = [finding.verdict for finding in report.findings if finding.decides and finding.verdict != "skipped"]
    if not verdicts:
        return "No check could run, so nothing was shown."
    failed, unsettled = verdicts.count("fail"), verdicts.count("inconclusive")
    if len(verdicts) == 1 and verdicts != ["info"]:
        return {"pass": "The check passed.", "fail": "The check failed."}.get(verdicts[0], "The check could not tell.")
    total = count(len(verdicts), "finding") + (" on the repaired file" if report.repair else "")
    if failed:
        more = f", and {unsettled} {'is' if unsettled == 1 else 'are'} inconclusive" if unsettled else ""
        return f"{failed} of {total} failed{more}."
    if unsettled:
        return f"Nothing failed, but {unsettled} of {total} could not be settled."
    if "pass" in verdicts:
        return f"Nothing failed among {total}."
    choice = _recommending(report)
    return choice.recommendation if choice and choice.recommendation else "Measured, with no limit to judge by."


def next_steps(report: Report) -> list[Action]:
    given: dict[tuple[str, str], dict[str, list[str]]] = {}
    for finding in concerns(report):
        repairs = [("To repair it:", finding.repair)] if finding.repair else []
        for advice in [*((advice, "") for advice in finding.advice), *repairs]:
            given.setdefault(advice, {}).setdefault(finding.check, []).append(variant_name(finding))
    actions = [
        Action(listed([f"{check} ({'; '.join(names)})" for check, names in checks.items()]), *advice)
        for advice, checks in given.items()
    ]
    actions += [
        Action(f"{found.check} (skipped)", found.summary) for found in report.findings if found.verdict == "skipped"
    ]
    if choice := _recommending(report):
        actions += [Action(choice.check, advice) for advice in choice.advice]
    elif report.verdict == "info":
        actions.append(Action("no limits", "To turn these measurements into a gate, set limits in truing.toml."))
    has_file = report.original or report.export
    if any(finding.simulated and finding.after for finding in report.findings) and not has_file:
        proof = "These only predict. For proof, run the same checks on the real file, with the same inputs:"
        command = "audit" if report.command == "audit" else "check NAME"  # An audit may not run these checks.
        actions.append(Action("simulated steps", proof, f"truing {command} FILE --original MODEL"))
    return actions


def export_sentence(export: Export) -> str:
    types = f" Its matrices: {format_fact(export.tensor_types)}." * bool(export.tensor_types)
    hashed = "SHA-256" if export.fingerprint in export.sha256.values() else "Fingerprint"
    return (
        f"Exported as {export.target}: {export.path}, {size(export.bytes)}, which ran in {export.engine}.{types} "
        f"{hashed}: {export.fingerprint}."
    )


def format_interval(quantity: Quantity, unit: Unit, *, signed: bool = False) -> str:
    """The confidence interval. Empty where there is none, as when every item was measured."""
    if quantity.low is None or quantity.high is None or quantity.low == quantity.high:
        return ""
    return f"{number(quantity.low, unit, signed=signed)} to {number(quantity.high, unit, signed=signed)}"


def format_value(quantity: Quantity, unit: Unit, *, signed: bool = False) -> str:
    """A value with its confidence interval and its sample size."""
    within = ", ".join(filter(None, [format_interval(quantity, unit, signed=signed), f"n = {quantity.n:,}"]))
    return f"{number(quantity.value, unit, signed=signed)} ({within})"


def metrics_of(findings: list[Finding]) -> dict[str, Metric]:
    """Each metric that any of the findings has. One that carries a limit stands for the others."""
    metrics: dict[str, Metric] = {}
    for finding in findings:
        metrics |= {name: metric for name, metric in finding.metrics.items() if name not in metrics or metric.limit}
    return metrics


def format_fact(value: Any) -> str:
    """A fact from the record, on one line."""
    if isinstance(value, dict):
        return ", ".join(f"{key}: {format_fact(part)}" for key, part in value.items() if part not in (None, {}, []))
    if isinstance(value, list):
        return ", ".join(map(format_fact, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else str(value)
