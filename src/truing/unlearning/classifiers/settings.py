"""What `recall` and `forget` add for classifiers. Imports no torch."""

from typing import Literal

from truing.core.components import MetricSpec
from truing.core.findings import Limit
from truing.models.classifiers.settings import LabelledColumns

_MAX_DROP = Limit(max=0.05)

CLASSIFIER_METRICS = {
    "unlearning_accuracy": MetricSpec("forget rows misclassified (UA)", better=None, headline=True),
    "retain_accuracy": MetricSpec("accuracy on retain rows (RA)", better="higher", plotted=True),
    "test_accuracy": MetricSpec("accuracy on test rows (TA)", better="higher", plotted=True),
    "mia_efficacy": MetricSpec("forget rows taken for unseen (MIA efficacy)", better=None, plotted=True),
    "average_gap": MetricSpec("the average gap to the reference"),
    "confidence_auc": MetricSpec("the AUC of confidence, forget against test rows", "number", better=None),
    "unseen_accuracy": MetricSpec("accuracy on test rows of what was removed"),
    "class_auc": MetricSpec("the AUC of the removed classes' outputs", "number", better=None),
    "retain_accuracy_drop": MetricSpec("the drop in accuracy on retain rows", "share_change", limit=_MAX_DROP),
    "class_accuracy_drop": MetricSpec("the largest drop in one class", "share_change", limit=Limit(max=0.25)),
    "test_accuracy_drop": MetricSpec("the drop in accuracy on test rows", "share_change", limit=_MAX_DROP),
}


class ClassifierRows(LabelledColumns):
    removal: Literal["auto", "classes", "group", "rows"] = "auto"
    """For a classifier: what to unlearn. By default the forget rows' classes if no retain row has them, else rows."""
