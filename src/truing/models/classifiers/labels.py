"""From the labels in the user's rows to the positions of a classifier's outputs."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from truing.core.errors import suggest
from truing.core.wording import some
from truing.data.labelled import Labelled
from truing.models.classifiers.model import Classifier


def class_numbers(rows: Sequence[Labelled], model: Classifier, note: Callable[[str], None]) -> dict[str, int]:
    """Refuses rows that the model cannot read, and labels that it does not have."""
    # Each of these keeps the first row of its kind, which is the one that an error names.
    of_each_type = {(type(row.input), getattr(row.input, "dtype", None)): row for row in reversed(rows)}
    first = {row.label: row for row in reversed(rows)}
    for row in of_each_type.values():
        if reason := model.feed.why_not(row.input):
            raise row.record.error(f"{reason}.")
    size = model.class_count(rows[0].input)
    exact = {name: at for at, name in enumerate(model.classes)}
    in_any_case = {name.casefold(): at for at, name in enumerate(model.classes)}
    synonyms = _by_synonym(model.classes)
    named = {label: exact.get(label, in_any_case.get(label.casefold(), synonyms.get(_plain(label)))) for label in first}
    if None not in named.values():
        return {label: at for label, at in named.items() if at is not None}
    if not model.classes and len(first) == size and not any(label.lstrip("-").isdecimal() for label in first):
        note(f"{model.name} does not name its classes, so they were taken in sorted order: {some(sorted(first))}.")
        return {label: at for at, label in enumerate(sorted(first))}
    numbers = {}
    for label, row in reversed(first.items()):
        number = label.removeprefix("LABEL_")
        at = int(number) if number.isdecimal() and len(number) < 10 else named[label]
        if at is None or at >= size:
            fix = suggest(label, model.classes) if model.classes else "Name them in order with --classes."
            raise row.record.error(
                f"{label!r} is none of the classes of {model.name}, which run from 0 to {size - 1}. {fix}"
            )
        numbers[label] = at
    return numbers


def _by_synonym(classes: Sequence[str]) -> dict[str, int]:
    """ImageNet's classes are lists, as in "African elephant, Loxodonta africana". A shared name fits no class."""
    owners = defaultdict(set)
    for at, names in enumerate(classes):
        for name in names.split(","):
            owners[_plain(name)].add(at)
    return {name: min(found) for name, found in owners.items() if len(found) == 1}


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
