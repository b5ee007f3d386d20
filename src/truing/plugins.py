"""What another package needs in order to add a check, a repair, a scorer, a shipping step or a kind of subject."""

from truing.behavior.tasks.settings import Scorer
from truing.core.components import Check, Loader, MetricSpec, Repair, Step, SubjectKind
from truing.core.findings import Artefact, Limit
from truing.core.settings import Source
from truing.core.stats import mean, rate, rise
from truing.core.subjects import Capability, Work
from truing.data.prompts import read_prompts
from truing.unlearning.methods.settings import Objective

__all__ = [
    "Artefact",
    "Capability",
    "Check",
    "Limit",
    "Loader",
    "MetricSpec",
    "Objective",
    "Repair",
    "Scorer",
    "Source",
    "Step",
    "SubjectKind",
    "Work",
    "mean",
    "rate",
    "read_prompts",
    "rise",
]
