"""Deletion requests: the training file without one person, and the record of their removal."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from truing.core.errors import InputError
from truing.core.findings import Removal
from truing.core.fingerprints import file_fingerprint
from truing.data.rewriting import RowFile
from truing.unlearning.identifiers import Identifiers
from truing.unlearning.pii_discovery import all_text_of
from truing.unlearning.settings import ForgetRows


@dataclass(frozen=True)
class CleanedFile:
    file: RowFile
    kept: list[int]
    mentioning: list[int]
    identifiers: Identifiers

    @classmethod
    def of(cls, file: RowFile, kept: list[int], identifiers: Identifiers) -> Self:
        mentioning = [at for at in kept if identifiers.values and identifiers.is_in(all_text_of(file.records[at]))]
        return cls(file, kept, mentioning, identifiers)

    def write(self, folder: Path) -> Path:
        return self.file.write(folder, self.kept, edit=self.identifiers.masked, edited=self.mentioning)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(
            self.file.content(self.kept, edit=self.identifiers.masked, edited=self.mentioning)
        ).hexdigest()


def refuse_naming_request(settings: ForgetRows, identifiers: Identifiers) -> None:
    values = [condition.partition("=")[2] for condition in settings.where]
    personal = Identifiers([*identifiers.forms, *(value for value in values if len(value.strip()) > 2)])
    if settings.request and personal.is_in(settings.request):
        raise InputError(
            "--request holds the person's name or number, and goes into a record that must name nobody. "
            "Give the reference of their request, such as a ticket's number."
        )


def record_of(
    settings: ForgetRows, cleaned: CleanedFile | None, counts: dict[str, int], tried: Sequence[str]
) -> Removal:
    hashes = {}
    if isinstance(settings.data, Path) and settings.data.is_file():
        hashes["Old data"] = file_fingerprint(settings.data)
    if cleaned:
        hashes["Cleaned data"] = cleaned.sha256
        rows, kept = len(cleaned.file.records), len(cleaned.kept)
        of_rows = {"Rows in the old data": rows, "Rows removed": rows - kept, "Rows in the cleaned data": kept}
        counts = of_rows | {"Of these, with an identifier masked": len(cleaned.mentioning)} | counts
    return Removal(request=settings.request, counts=counts, tried=list(tried), hashes=hashes)
