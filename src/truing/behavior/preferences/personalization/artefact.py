"""The file of chains that the first stage writes, read back as a subject."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truing.behavior.preferences.pairs import Pair, read_pairs
from truing.behavior.preferences.personalization.settings import ChainsLoader
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability, Work


class ChainFile:
    """Pairs and their chains, as the subject that the chains stage leaves."""

    kind = "chains"
    capabilities: frozenset[Capability] = frozenset()

    def __init__(self, name: str, pairs: Sequence[Pair]) -> None:
        self.name, self.pairs = name, pairs

    def fingerprint(self) -> str:
        return fingerprint(self.pairs)

    def describe(self) -> dict[str, Any]:
        return {"pairs": len(self.pairs)}

    def seconds(self, work: Work) -> float:
        return 0.0

    def release(self) -> None:
        """It holds no weights."""


def load_chains(_: ChainsLoader, path: Path) -> ChainFile:
    return ChainFile(str(path), read_pairs(path))
