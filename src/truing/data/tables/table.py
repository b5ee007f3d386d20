"""A table as a subject."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from truing.core.errors import InputError, suggest
from truing.core.subjects import Capability, Work
from truing.data.delimited import column_key


@dataclass(eq=False)
class Table:
    name: str
    frame: pd.DataFrame
    hidden: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    kind = "table"
    capabilities = frozenset({Capability.ROWS})

    def column(self, name: str) -> str:
        names = list(self.frame.columns)
        matches = [name] if name in names else [known for known in names if column_key(known) == column_key(name)]
        if len(matches) != 1:
            raise InputError(f"{self.name} has no column called {name!r}. {suggest(name, names)}")
        return matches[0]

    @cached_property
    def identifiers(self) -> tuple[str, ...]:
        return tuple(name for name in self.frame.columns if column_key(name).split("_")[-1] == "id")

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(list(self.frame.columns)).encode())
        digest.update(pd.util.hash_pandas_object(self.frame, index=False).to_numpy().tobytes())
        return digest.hexdigest()

    def describe(self) -> dict[str, Any]:
        return {"rows": len(self.frame), "columns": self.frame.shape[1]}

    def seconds(self, work: Work) -> float:
        return self.frame.size * 1e-5

    def release(self) -> None:
        """The rows stay: a check and a repair both read them, and they are small beside a model."""
