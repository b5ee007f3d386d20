"""The `disclosure` check: what it reads, and what it measures."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import flag
from truing.data.tables import Table, read_table
from truing.privacy.disclosure.comparison import Comparison
from truing.privacy.disclosure.identifiers import examine_identifiers
from truing.privacy.disclosure.metrics import evaluate_disclosure
from truing.privacy.disclosure.repeats import repeat_counts
from truing.privacy.disclosure.settings import Disclosure

_TABLE = "disclosure"
_PARTS = (
    "control",
    "exact_copies",
    "near_copies",
    "partial_copies",
    "reused_values",
    "membership",
    "singling_out",
    "linkability",
    "inference",
)


@dataclass(frozen=True)
class _Part:
    id: str
    measure: Callable[[], Row]


class DisclosureCheckImpl(CheckImpl):
    def __init__(self, settings: Disclosure, scope: Scope) -> None:
        self._settings, self._scope = settings, scope
        self._real, self._holdout = (self._read(name, getattr(settings, name)) for name in ("real", "holdout"))
        self._admitted: dict[Table, Comparison | None] = {}

    def admit(self, table: Table) -> dict[str, Work]:
        self._admitted[table] = self._compare(table)
        return {}

    def measure(self, table: Table, evidence: Evidence) -> None:
        comparison = self._admitted.pop(table, None) or self._compare(table)
        parts = [_Part("file", partial(self._examine_file, table, comparison))]
        if comparison and comparison.is_possible:
            parts += [_Part(name, getattr(comparison, name)) for name in _PARTS]
        evidence.collect(_TABLE, parts, lambda batch: [batch[0].measure()], batch_size=1, label="disclosure attacks")

    def judge(self, trial: Trial, card: Scorecard) -> str:
        return evaluate_disclosure(trial.evidence.rows(_TABLE), card)

    def _read(self, name: str, source: Any) -> Table | None:
        if source is None:
            return None
        try:
            table = read_table(source)
        except InputError as error:
            raise InputError(f"{flag(name)}: {error}") from None
        self._scope.read(name, source, lambda _: table.fingerprint())
        return table

    def _compare(self, table: Table) -> Comparison | None:
        if self._real is None:
            return None
        return Comparison(table, self._real, self._holdout, self._settings, self._scope.seed, self._scope.limit)

    def _examine_file(self, table: Table, comparison: Comparison | None) -> Row:
        """Names and counts only: no cell's value may be stored."""
        owners = comparison.owners if comparison and comparison.is_possible else None
        unread = [*table.hidden, *(f"the sheet {name}" for name in table.other_sheets)]
        row: Row = {"hidden": unread, "identifiers": examine_identifiers(table, self._real, owners)}
        if comparison is None:
            counts = repeat_counts(table)
            return row | {"repeated": int(np.count_nonzero(counts > 1)), "distinct": len(counts)}
        differing = {name: getattr(comparison.alignment, name) for name in ("unknown", "recoded", "rescaled")}
        row["rounded"] = comparison.rounded
        return row | differing | {"absent": comparison.absent, "compared": comparison.alignment.cells.shape[1]}
