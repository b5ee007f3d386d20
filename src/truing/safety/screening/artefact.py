"""A file of fine-tuning rows, each one a document, as the artefact of a repair."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability, Work
from truing.data.conversations import COLUMNS
from truing.data.documents import Document, document_of
from truing.data.records import read_records


def read_rows(source: Any) -> list[Document]:
    """The lines of a text file are not joined into passages here: each must be kept or dropped by itself."""
    return [document_of(record) for record in read_records(source, COLUMNS)]


@dataclass(frozen=True)
class TrainingRows:
    name: str
    documents: list[Document]
    kind = "file of fine-tuning rows"
    capabilities = frozenset[Capability]()

    def __repr__(self) -> str:
        return f"<{len(self.documents):,} fine-tuning rows in {self.name}>"

    def fingerprint(self) -> str:
        return fingerprint(self.documents)

    def describe(self) -> dict[str, Any]:
        return {"rows": len(self.documents)}

    def seconds(self, work: Work) -> float:
        return 0.0

    def release(self) -> None:
        """It holds nothing heavy."""


def open_rows(_loader: object, path: Path) -> TrainingRows:
    return TrainingRows(str(path), read_rows(path))
