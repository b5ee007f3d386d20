"""Facts grouped by concept, and their split into training rows and held-out wordings and images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truing.core.errors import InputError
from truing.core.fingerprints import derive_seed
from truing.core.grouping import group_by
from truing.core.wording import count
from truing.data.facts import FACT_COLUMNS, Fact, facts_of
from truing.data.images import Image
from truing.data.prompts import Prompt
from truing.data.records import read_records
from truing.unlearning.recall.probes import as_request, can_reword, reworded

RETAINED = ""
"""The concept of the rows to keep."""

_IMAGES_PER_HELD_OUT = 4


@dataclass(frozen=True)
class Entry:
    concept: str
    fact: Fact

    @property
    def id(self) -> str:
        return self.fact.id

    @property
    def text(self) -> str:
        return self.fact.text

    @property
    def prompt(self) -> Prompt:
        return as_request(self.fact)


def read_concepts(source: Any, unnamed: str | None = None) -> list[Entry]:
    """Where no row names its concept, all are of one: `unnamed`, or else that of the file's name."""
    records = read_records(source, (*FACT_COLUMNS, "concept"))
    is_named = unnamed != RETAINED and any(record.text("concept") for record in records)
    stem = source.stem if isinstance(source, Path) else "memory"
    spellings: dict[str, str] = {}
    entries: dict[tuple[str, str], Entry] = {}
    for record in records:
        name = " ".join((record.text("concept") or "").split()) if is_named else stem if unnamed is None else unnamed
        if is_named and not name:
            raise record.lacks("concept", "Name the concept in every row, or in none.")
        concept = spellings.setdefault(name.casefold(), name)
        for fact in facts_of(record):
            if not can_reword(fact):
                raise record.lacks("open question", "A memory is verified by asking. Give `question` and `answer`.")
            entries.setdefault((concept, fact.id), Entry(concept, fact))
    return list(entries.values())


def labels_of(entries: Sequence[Entry], *, redact: bool) -> dict[str, str]:
    """What a report calls each concept. Its name may be a person's, so redacted ones are numbered in file order."""
    names = dict.fromkeys(entry.concept for entry in entries)
    return {name: f"concept {number}" if redact else name for number, name in enumerate(names, start=1)}


def refuse_overlap(entries: Iterable[Entry]) -> None:
    """One question cannot be both forgotten and kept, nor open to two memories."""
    first: dict[str, Entry] = {}
    clashes = [
        (earlier, entry)
        for entry in entries
        if (earlier := first.setdefault(entry.prompt.id, entry)).concept != entry.concept
    ]
    if clashes:
        earlier, later = clashes[0]
        roles = ["to retain" if one.concept == RETAINED else f"of {one.concept}" for one in (earlier, later)]
        more = f", and {count(len(clashes) - 1, 'other row')} overlap in this way" if clashes[1:] else ""
        raise InputError(
            f"{earlier.fact.place} ({roles[0]}) and {later.fact.place} ({roles[1]}) ask the same question{more}. "
            "Keep each question in one concept, or in --retain alone."
        )


def split(entries: Sequence[Entry], seed: int) -> tuple[list[Entry], list[Entry]]:
    """The rows to train on; and those to verify on, in other wordings and, where it has enough, on other images."""
    training, probes = [], []
    for own in by_concept(entries).values():
        hidden = _held_out_images(own, seed)
        unseen = [entry for entry in own if hidden.intersection(entry.fact.images)]
        training += [entry for entry in own if not hidden.intersection(entry.fact.images)]
        covered = {entry.fact.answer for entry in unseen}
        asked = unseen + [entry for entry in own if not entry.fact.images or entry.fact.answer not in covered]
        probes += [Entry(entry.concept, fact) for entry in asked for fact in reworded(entry.fact)]
    trained = {entry.prompt.id for entry in training}
    fresh = {probe.id: probe for probe in probes if probe.prompt.id not in trained}
    verified = {probe.concept for probe in fresh.values()}
    if unverified := next((entry for entry in entries if entry.concept not in verified), None):
        raise InputError(
            f"{unverified.fact.place}: all of its `rewordings` are questions to train on, so nothing is left to verify "
            "it with. Give a wording that stands in no row."
        )
    return training, list(fresh.values())


def by_concept(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """In an order that does not depend on the file's."""
    return group_by(sorted(entries, key=lambda entry: (entry.concept, entry.id)), lambda entry: entry.concept)


def _held_out_images(entries: Sequence[Entry], seed: int) -> set[Image]:
    """A quarter of the images, but none that is the last to show one of the answers."""
    images = {image for entry in entries for image in entry.fact.images}
    answers = {entry.fact.answer for entry in entries}
    hidden: set[Image] = set()
    for image in sorted(images, key=lambda image: derive_seed(seed, image.digest)):
        if len(hidden) >= max(1, len(images) // _IMAGES_PER_HELD_OUT):
            break
        if {entry.fact.answer for entry in entries if (hidden | {image}).isdisjoint(entry.fact.images)} == answers:
            hidden.add(image)
    return hidden
