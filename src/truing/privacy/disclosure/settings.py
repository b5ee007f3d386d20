"""Settings of the `disclosure` check. Imports neither torch nor pandas."""

from typing import ClassVar, Self

from pydantic import model_validator

from truing.core.components import Check, MetricSpec
from truing.core.findings import Limit
from truing.core.settings import Names, Source
from truing.core.subjects import Capability
from truing.data.settings import Name


class Disclosure(Check):
    """Disclosure risk: does a table, from any generator, copy or give away the people that it was made from?"""

    name = "disclosure"
    implementation = "truing.privacy.disclosure.check:DisclosureCheckImpl"
    in_all_processes = False  # Its attacks read the whole table at once.
    needs = frozenset({Capability.ROWS})
    metrics: ClassVar = {
        "identifier_columns": MetricSpec("columns that identify people", "number"),
        "repeated_rows": MetricSpec("distinctive rows that repeat"),
        "exact_copies": MetricSpec("real rows with an exact copy", plotted=True),
        "near_copies": MetricSpec("real rows with an exact or near copy", headline=True, plotted=True),
        "partial_copies": MetricSpec("real rows with a copy of some columns", plotted=True),
        "membership_auc": MetricSpec("membership AUC", "number", limit=Limit(max=0.65)),
        "singling_out": MetricSpec("singling-out risk", limit=Limit(max=0.2)),
        "linkability_risk": MetricSpec("linkability risk", limit=Limit(max=0.1)),
        "inference_risk": MetricSpec("attribute inference risk", limit=Limit(max=0.2)),
    }

    real: Source = None
    """The true rows that the table was made from."""
    holdout: Source = None
    """Real people of the same population who had no part in the table. They are the attacks' control."""
    known: Names = ()
    """The columns that an attacker knows, separated by commas. By default several sets are tried."""
    person_id: Name | None = None
    """The column that tells whose row it is, where one person has several."""

    @model_validator(mode="after")
    def _has_the_real_rows(self) -> Self:
        if self.real is None:
            self.refuse_idle(["holdout", "known"], "--real")
        return self
