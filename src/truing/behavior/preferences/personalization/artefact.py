"""The file of chains that the first stage writes, read back as a subject."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truing.behavior.preferences.pairs import Pair, read_pairs
from truing.behavior.preferences.personalization.settings import ChainsLoader
from truing.core.data_subjects import DataSubject
from truing.core.fingerprints import fingerprint


class ChainFile(DataSubject):
    """Pairs and their chains, as the subject that the chains stage leaves."""

    kind = "chains"

    def __init__(self, name: str, pairs: Sequence[Pair]) -> None:
        self.name, self.pairs = name, pairs

    def fingerprint(self) -> str:
        return fingerprint(self.pairs)

    def describe(self) -> dict[str, Any]:
        return {"pairs": len(self.pairs)}


def load_chains(_: ChainsLoader, path: Path) -> ChainFile:
    return ChainFile(str(path), read_pairs(path))
