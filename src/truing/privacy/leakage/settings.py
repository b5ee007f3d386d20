"""Settings of the `smote-leakage` check. Imports neither torch nor pandas."""

from pathlib import Path
from typing import Annotated, ClassVar

from truing.core.components import Check, MetricSpec
from truing.core.settings import Source, Trait
from truing.core.subjects import Capability
from truing.data.settings import Name


class SmoteLeakage(Check):
    """Reconstruction and membership inference: can the real records behind a SMOTE-balanced table be recovered?"""

    name = "smote-leakage"
    implementation = "truing.privacy.leakage.check:LeakageCheckImpl"
    in_all_processes = False  # Its attack reads the whole table at once.
    revision = 2
    needs = frozenset({Capability.ROWS})
    may_be_smote: ClassVar[bool] = True
    """False where it is known how the table was made, so that coarse columns are no reason for doubt."""
    metrics: ClassVar = {
        "exposed_records": MetricSpec("records picked out or rebuilt", "number", headline=True),
        "rows_on_lines": MetricSpec("rows that lie between two others", plotted=True),
        "oversampling_ratio": MetricSpec("new rows for each real one", "number", better=None),
        "recall_bound": MetricSpec("least expected recall of reconstruction"),
        "approximate_recall_bound": MetricSpec("least expected recall, from the ratio alone"),
        "planted_precision": MetricSpec("precision on planted records", better=None),
        "planted_recall": MetricSpec("recall of planted records", better=None),
        "precision": MetricSpec("exposed records that are real", plotted=True),
        "recall": MetricSpec("real records that are exposed", plotted=True),
        "copied_rows": MetricSpec("real rows that the release holds as they are"),
        "interpolated_rows": MetricSpec("new rows that lie between two real ones"),
        "release_membership": MetricSpec("real rows nearer to the release than to their peers", plotted=True),
        "synthetic_membership_auc": MetricSpec("membership AUC against SMOTE's output", "number", plotted=True),
        "classifier_membership_auc": MetricSpec("membership AUC against a classifier", "number", plotted=True),
        "naive_precision": MetricSpec("precision of a forest that tells real from new", plotted=True),
        "naive_recall": MetricSpec("recall of a forest that tells real from new"),
        "closest_record_distance": MetricSpec("distance to the closest real record", "number", "higher", plotted=True),
        "linkability": MetricSpec("real rows whose two halves can be linked", plotted=True),
    }

    label: Name | None = None
    """The column that holds each row's class."""
    real: Source = None
    """The true rows that the table was made from. Adds precision, recall and membership inference."""
    save_records: Annotated[Path | None, Trait.INCIDENTAL, Trait.NOT_IN_CONFIG] = None
    """A CSV file to write the recovered records to. No report holds their values."""
