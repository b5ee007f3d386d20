"""Settings of the `rebalance` repair, of the check that it brings along, and of its loaders. Imports no pandas."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from truing.core.components import Check, Loader, MetricSpec, Repair, SelfCheckingLoader
from truing.core.findings import Finding, Limit
from truing.core.settings import IN_PYTHON, Source
from truing.core.subjects import Capability
from truing.data.settings import Name
from truing.privacy.disclosure.settings import Disclosure
from truing.privacy.leakage.settings import SmoteLeakage


class Rebalance(Repair):
    """Balances classes without SMOTE: class weights for training, or a differentially private table for release."""

    name = "rebalance"
    implementation = "truing.privacy.rebalancing.repair:RebalanceRepairImpl"
    needs = frozenset({Capability.ROWS})
    preserves = ("smote-leakage",)
    sets_itself = ("real", "save_records")
    revision = 2
    may_start_over = False
    harm_limits: ClassVar = {}

    label: Name | None = None
    """The column that holds each row's class."""
    method: Literal["weights", "dp"] = "weights"
    """What to make: class weights and thresholds to train with, or (dp) a differentially private table to release."""
    epsilon: Annotated[float, Field(ge=0.001, le=100)] | None = None
    """The privacy budget of --method dp. Smaller is safer and noisier, and 1 is a common choice."""
    delta: Annotated[float, Field(ge=0, le=1e-5)] = 0
    """The delta of --method dp. With one, such as 1e-6, the noise is Gaussian, and smaller for a wide table."""
    keep_shares: bool = False
    """For --method dp, keep the true shares of the classes. Without --label they are always kept."""
    bounds: Source = None
    """For --method dp, a TOML file of each column's public range or categories. If it is absent, a draft is written."""
    person_id: Name | None = None
    """The column that tells whose row it is, where one person has several."""

    @classmethod
    def proposed_for(cls, check: Check, finding: Finding) -> Mapping[str, Any] | None:
        if check.name not in ("disclosure", *cls.preserves):
            return None
        real = check.stored()["real"]
        subject = "REAL_TABLE" if real in (None, IN_PYTHON) else real
        return {"subject": subject, "method": "dp", "epsilon": 1, "bounds": "bounds.toml"}

    @model_validator(mode="after")
    def _fits_the_method(self) -> Self:
        if self.method == "weights" and (self.epsilon is not None or self.bounds is not None):
            raise ValueError("--epsilon and --bounds are for --method dp. Add that, or drop them")
        if self.method == "weights" and (self.delta or self.keep_shares):
            raise ValueError("--delta and --keep-shares are for --method dp. Add that, or drop them")
        if self.method == "weights" and self.label is None:
            raise ValueError("--label is required for class weights. Name the class column, or add --method dp")
        if self.method == "dp" and self.epsilon is None:
            raise ValueError("--method dp needs a privacy budget. Add --epsilon 1, or less for a stronger guarantee")
        return self


class ReleaseDisclosure(Disclosure):
    """`disclosure`, on a private table and the rows that it was fitted on."""

    is_listed = False
    implementation = "truing.privacy.rebalancing.release_check:ReleaseDisclosureImpl"

    fitted_on: Annotated[Any, Field(exclude=True)]

    @property
    def is_implied(self) -> bool:
        return True


class ReleaseLeakage(SmoteLeakage):
    """`smote-leakage`, on a private table."""

    is_listed = False
    may_be_smote = False


class Classifier(Check):
    """Does a classifier still find the rare classes among real rows that the repair never saw?"""

    name = "classifier"
    is_listed = False
    implementation = "truing.privacy.rebalancing.check:ClassifierCheckImpl"
    needs = frozenset({Capability.ROWS})
    metrics: ClassVar = {
        "pr_auc": MetricSpec("PR-AUC on held-out rows", "number", better="higher", plotted=True),
        "roc_auc": MetricSpec("ROC-AUC on held-out rows", "number", better="higher", limit=Limit(min=0.55)),
        "recall": MetricSpec("rare rows found", better="higher"),
        "f1": MetricSpec("F1 of the rare classes", "number", better="higher"),
        "pr_auc_change": MetricSpec("the change in PR-AUC", "number", better="higher"),
        "f1_change": MetricSpec("the change in F1", "number", better="higher", limit=Limit(min=-0.10)),
    }

    split: Annotated[Any, Field(exclude=True)]
    """The repair's train/test split. It cannot be typed in, which is why the registry lacks this check."""


class TableFile(Loader):
    """A `data.<ext>` table in the format of the original."""

    name = "table"
    implementation = "truing.privacy.rebalancing.artefact:load_table"


class WeightsFile(SelfCheckingLoader):
    """A `weights.json` file of class weights and decision thresholds."""

    name = "class-weights"
    implementation = "truing.privacy.rebalancing.artefact:load_weights"
