"""Which runs are repeats of one another, and short labels that tell the others apart."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from truing.core.findings import Report
from truing.core.fingerprints import fingerprint

# These decide no measurement, or add findings without changing the others.
_IGNORED_SETTINGS = ("seed", "redact", "limits", "after", "revisions")
_MAX_VALUE = 40


class Facet(NamedTuple):
    """One respect in which two runs may differ."""

    content: str
    words: str


Facets = dict[str, Facet]


def facets_of(report: Report) -> Facets:
    """In the order in which they make a good label. A file or a model counts by its content, not by its name."""
    facets = {
        "subject": Facet(report.subject["fingerprint"], report.subject["name"]),
        "repair": Facet(report.repair or "", report.repair or "no repair"),
    }
    if report.original:
        facets["original"] = Facet(report.original["fingerprint"], f"from {report.original['name']}")
    for role, model in (("subject", report.subject), ("original", report.original or {})):
        if model.get("format") == "endpoint":  # Its fingerprint is that of an address, whatever is behind it.
            served = str(model.get("served_as", model["name"]))
            facets[f"served {role}"] = Facet(served, f"served as {served}")
            facets["date"] = Facet(report.created[:10], f"on {report.created[:10]}")
    if isinstance(revisions := report.settings.get("revisions"), dict):
        facets |= {f"revision of the {name}": Facet(str(n), f"{name}, revision {n}") for name, n in revisions.items()}
    inputs = {name.replace("_", "-"): entry for name, entry in report.inputs.items()}
    sources = {name: entry["source"] for name, entry in inputs.items()}
    for name, value in _options({"repair": report.settings.get("repair") or {}, **report.settings}):
        if name not in sources and value not in sources.values():
            words = f"no {name}" if value is None else f"{name}={_plain(value):.{_MAX_VALUE}}"
            _add(facets, name, Facet(fingerprint(value), words))
    for name, entry in inputs.items():
        _add(facets, name, Facet(entry["fingerprint"], f"{name}={PurePath(entry['source']).name}"))
    return facets


def build_labels(facets: Sequence[Facets], folders: Sequence[str]) -> tuple[list[str], list[str]]:
    """A label for each, of only what sets it apart; and the names of the other respects in which they differ."""
    names = list(dict.fromkeys(name for one in facets for name in one))
    names.sort(key=lambda name: name not in ("subject", "repair", "method"))
    parts: list[list[str]] = [[] for _ in facets]
    groups, used = [list(range(len(facets)))], set()
    for name in names:
        finer: list[list[int]] = []
        for group in groups:
            alike = defaultdict(list)
            for index in group:
                alike[facets[index].get(name, Facet("", "")).content].append(index)
            finer += alike.values()
            if len(alike) == 1:
                continue
            used.add(name)
            for index in group:
                parts[index].append(facets[index].get(name, Facet("", f"no {name}")).words)
        groups = finer
    labels = [", ".join(words) or one["subject"].words for words, one in zip(parts, facets, strict=True)]
    for extras in (folders, range(1, len(labels) + 1)):
        labels = [
            f"{label} ({extra})" if labels.count(label) > 1 else label
            for label, extra in zip(labels, extras, strict=True)
        ]
    varying = [name for name in names if len({one[name].content for one in facets if name in one}) > 1]
    return labels, [name for name in varying if name not in used]


def _options(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict) and name not in _IGNORED_SETTINGS:
            yield from _options(value)
        elif name not in (*_IGNORED_SETTINGS, "repair"):
            yield name.replace("_", "-"), value


def _add(facets: Facets, name: str, facet: Facet) -> None:
    """Two components may give one name two values."""
    while facets.setdefault(name, facet) != facet:
        name += "'"


def _plain(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
