"""Keeping a removed person out of a report, where a file or a folder was named after them."""

from collections.abc import Mapping, Sequence
from typing import Any

from truing.core.findings import Report
from truing.data.sensitive import Matcher


def anonymize(report: Report, identifiers: Sequence[str]) -> Report:
    if not any(finding.removal for finding in report.findings):
        return report
    matcher = Matcher(identifiers, personal=True)
    models = [model["name"] for model in (report.subject, report.original) if model]
    names = sorted([*models, *(one["source"] for one in report.inputs.values())], key=len, reverse=True)
    masks = {name: matcher.masked(name, lambda _: "[removed]") for name in names if matcher.is_in(name)}
    return Report(**_replaced(report.model_dump(), masks), folder=report.folder) if masks else report


def _replaced(value: Any, masks: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: part if key == "fingerprint" else _replaced(part, masks) for key, part in value.items()}
    if isinstance(value, list):
        return [_replaced(part, masks) for part in value]
    for name, mask in masks.items() if isinstance(value, str) else ():
        value = value.replace(name, mask)
    return value
