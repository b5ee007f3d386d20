"""What `recall` and `forget` add for classifiers. Imports no torch."""

from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from truing.core.components import MetricSpec
from truing.core.findings import Limit
from truing.forgetting.unlearning.objectives import Unlearning, Weight
from truing.models.classifiers.settings import LabelledColumns

_LARGEST_DROP = Limit(max=0.05)

CLASSIFIER_METRICS = {
    "unlearning_accuracy": MetricSpec("forget rows misclassified (UA)", better=None, headline=True),
    "retain_accuracy": MetricSpec("accuracy on retain rows (RA)", better="higher", plotted=True),
    "test_accuracy": MetricSpec("accuracy on test rows (TA)", better="higher", plotted=True),
    "mia_efficacy": MetricSpec("forget rows taken for unseen (MIA efficacy)", better=None, plotted=True),
    "average_gap": MetricSpec("the average gap to the reference"),
    "confidence_auc": MetricSpec("the AUC of confidence, forget against test rows", "number", better=None),
    "unseen_accuracy": MetricSpec("accuracy on test rows of what was removed"),
    "class_auc": MetricSpec("the AUC of the removed classes' outputs", "number", better=None),
    "retain_accuracy_drop": MetricSpec("the drop in accuracy on retain rows", "share_change", limit=_LARGEST_DROP),
    "class_accuracy_drop": MetricSpec("the largest drop in one class", "share_change", limit=Limit(max=0.25)),
    "test_accuracy_drop": MetricSpec("the drop in accuracy on test rows", "share_change", limit=_LARGEST_DROP),
}


class ClassifierRows(LabelledColumns):
    removal: Literal["auto", "classes", "group", "rows"] = "auto"
    """For a classifier: what is to go. By default the forget rows' classes if no retain row has them, or else rows."""


def _as_smoothing(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        if value == "adaptive" or -1e6 < float(value) <= 0:
            return value
    raise ValueError("give adaptive, or a rate such as -1; one above 0 works against forgetting")


Smoothing = Annotated[float | Literal["adaptive"], BeforeValidator(_as_smoothing)]


class UGradSl(Unlearning):
    """Ascent on negatively smoothed labels, which moves a memorised row too, with descent on retain rows."""

    name = "ugradsl"
    implementation = "truing.forgetting.unlearning.ugradsl:SmoothedAscent"
    driven_by: ClassVar[Literal["forget", "retain"]] = "forget"

    smoothing: Smoothing = -0.4
    """The smoothing rate, or adaptive."""
    retain_share: Annotated[float, Field(ge=0, le=1)] = 0.9
    """The weight of the retain loss. The forget loss has the rest."""
    beta: Weight | None = None
    """For the adaptive rate, the distance within which a retain row is near. By default, the nearest tenth are."""


class UGradSlPlus(UGradSl):
    """The loss of ugradsl, for at least one pass over the retain rows."""

    name = "ugradsl-plus"
    driven_by = "retain"


class SalUn(Unlearning):
    """Random labels for the forget rows, learnt by the weights that matter most to them alone."""

    name = "salun"
    implementation = "truing.forgetting.unlearning.salun:RandomLabels"
    chooses_weights = True

    saliency: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of the weights to train."""
    retain_weight: Weight = 1.0
    """The weight of the retain loss."""
