"""Keeping a removed person out of a report, where a file or a folder was named after them."""

from collections.abc import Mapping, Sequence
from typing import Any

from truing.core.findings import Report
from truing.data.sensitive import Matcher


def anonymize(report: Report, identifiers: Sequence[str]) -> Report:
    if not any(finding.removal for finding in report.findings):
        return report
    masks = _masks([report.subject, report.original], report.inputs, identifiers)
    return Report(**_replaced(report.model_dump(), masks), folder=report.folder) if masks else report


def anonymize_recipe(recipe: dict[str, Any], identifiers: Sequence[str]) -> dict[str, Any]:
    return _replaced(recipe, _masks([recipe["subject"]], recipe["inputs"], identifiers))


def _masks(models: Sequence[Any], inputs: Mapping[str, Any], identifiers: Sequence[str]) -> dict[str, str]:
    matcher = Matcher(identifiers, personal=True)
    names = [*(model["name"] for model in models if model), *(one["source"] for one in inputs.values())]
    names.sort(key=len, reverse=True)
    return {name: matcher.masked(name, lambda _: "[removed]") for name in names if matcher.is_in(name)}


def _replaced(value: Any, masks: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: part if key == "fingerprint" else _replaced(part, masks) for key, part in value.items()}
    if isinstance(value, list):
        return [_replaced(part, masks) for part in value]
    for name, mask in masks.items() if isinstance(value, str) else ():
        value = value.replace(name, mask)
    return value
