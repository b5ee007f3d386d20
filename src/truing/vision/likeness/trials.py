"""Trials: which class each observer chose for each image. Those of a model are a subject."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truing.core.data_subjects import DataSubject
from truing.core.errors import InputError, suggest
from truing.core.files import user_path
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability
from truing.core.wording import listed, some
from truing.data.delimited import delimited_rows
from truing.data.files import decode, normalize_lines
from truing.vision.likeness import benchmark
from truing.vision.likeness.benchmark import CLASSES, NO_ANSWER, Stimulus
from truing.vision.likeness.settings import TrialsKind
from truing.vision.likeness.trial_files import trial_files

WHERE_FROM = "Give the raw-data folder of github.com/bethgelab/model-vs-human, or an archive of it."
_NEEDED = ("subj", "object_response", "category", "imagename")


@dataclass(frozen=True)
class StoredTrials(DataSubject):
    name: str
    observer: str
    answers: dict[Stimulus, str]

    kind = TrialsKind.name
    capabilities = frozenset({Capability.TRIALS})

    def fingerprint(self) -> str:
        return fingerprint(sorted(self.answers.items()))

    def describe(self) -> dict[str, Any]:
        return {"observer": self.observer, "trials": len(self.answers)}


def open_trials(settings: TrialsKind, target: Any) -> StoredTrials:
    name = os.fspath(target)
    models = {who: own for who, own in read_trials(user_path(name)).items() if not benchmark.is_person(who)}
    if not models:
        raise InputError(f"{name} holds only people's trials. Give it as --humans, and a model as the subject.")
    if settings.observer is None and len(models) > 1:
        raise InputError(f"{name} holds the trials of {some(sorted(models))}. Choose one with --observer.")
    observer = settings.observer or next(iter(models))
    if observer not in models:
        raise InputError(f"{name} holds no model called {observer!r}. {suggest(observer, sorted(models))}")
    return StoredTrials(f"{observer} in {name}", observer, models[observer])


def read_people(source: Any) -> list[tuple[str, list[tuple[Stimulus, str]]]]:
    """Each person's answers, in an order that the files' own has no part in."""
    if not isinstance(source, Path):
        raise InputError(f"--humans must name people's trials. {WHERE_FROM}")
    people = [
        (who, sorted(own.items())) for who, own in sorted(read_trials(source).items()) if benchmark.is_person(who)
    ]
    if not people:
        raise InputError(f"{source} holds no person's trials, whose subj begins with 'subject'. {WHERE_FROM}")
    return people


def read_trials(path: Path) -> dict[str, dict[Stimulus, str]]:
    """By observer. A copy of a trial counts once, and one that contradicts it is refused."""
    observers: dict[str, dict[Stimulus, str]] = {}
    known: dict[str, Stimulus] = {}
    for file, content in trial_files(path):
        for line, who, stimulus, answer in _trials_in(file, content):
            if (first := known.setdefault(stimulus.id, stimulus)) != stimulus:
                fault = f"{stimulus.name} is a {stimulus.category} here and a {first.category} elsewhere"
                raise InputError(f"{file}, line {line}: {fault}. Mend its category.")
            if observers.setdefault(who, {}).setdefault(first, answer) != answer:
                fault = f"{who} has a second, different answer for {stimulus.id}"
                raise InputError(f"{file}, line {line}: {fault}. Keep one session, or give each its own subj.")
    if not observers:
        raise InputError(f"{path} holds no CSV file with trials. {WHERE_FROM}")
    return observers


def _trials_in(file: Path, content: bytes) -> Iterator[tuple[int, str, Stimulus, str]]:
    named, folder = (benchmark.data_set_of(name) for name in (file.stem.partition("_")[0], file.parent.name))
    data_set = folder if named not in benchmark.DATA_SETS and folder in benchmark.DATA_SETS else named
    line = 0
    for line, row in delimited_rows(normalize_lines(decode(content, file), file), file, (*_NEEDED, "condition")):
        cells = row if isinstance(row, dict) else {}
        who, answer, category, image = (cells.get(name, "").strip() for name in _NEEDED)
        # Spreadsheets and data frames read "na" as a missing value, and write it back as nothing.
        if not (who and category and image) or "object_response" not in cells:
            missing = [name for name in _NEEDED if not cells.get(name, "").strip()]
            raise InputError(f"{file}, line {line}: found no {listed(missing, ' or ')}. Fill in {listed(_NEEDED)}.")
        answer, category = answer.lower() or NO_ANSWER, category.lower()
        if category not in CLASSES or (answer not in CLASSES and answer != NO_ANSWER):
            wrong = answer if category in CLASSES else category
            raise InputError(f"{file}, line {line}: {wrong!r:.40} is none of the 16 classes. {suggest(wrong, CLASSES)}")
        condition = benchmark.condition_of(data_set, cells.get("condition", "").strip())
        yield line, who, Stimulus(data_set, condition, benchmark.image_name(image), category), answer
    if not line:
        raise InputError(f"{file} has no trials under its header. Restore or remove it.")
