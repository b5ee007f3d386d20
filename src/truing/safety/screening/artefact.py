"""A file of fine-tuning rows, each one a document, as the artefact of a repair."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truing.core.data_subjects import DataSubject
from truing.core.fingerprints import fingerprint
from truing.data.conversations import COLUMNS
from truing.data.documents import Document, document_of
from truing.data.records import read_records


def read_rows(source: Any) -> list[Document]:
    """The lines of a text file are not joined into passages here: each must be kept or dropped by itself."""
    return [document_of(record) for record in read_records(source, COLUMNS)]


@dataclass(frozen=True)
class TrainingRows(DataSubject):
    name: str
    documents: list[Document]
    kind = "file of fine-tuning rows"

    def __repr__(self) -> str:
        return f"<{len(self.documents):,} fine-tuning rows in {self.name}>"

    def fingerprint(self) -> str:
        return fingerprint(self.documents)

    def describe(self) -> dict[str, Any]:
        return {"rows": len(self.documents)}


def open_rows(_loader: object, path: Path) -> TrainingRows:
    return TrainingRows(str(path), read_rows(path))
