"""The `recall` check. What it measures depends on the kind of subject."""

from typing import ClassVar

from truing.core.dispatch import ByCapability
from truing.core.subjects import Capability


class RecallCheckImpl(ByCapability):
    check_impls: ClassVar = {
        Capability.GENERATE: "truing.unlearning.recall.check:FactCheckImpl",
        Capability.CLASSIFY: "truing.unlearning.classifiers.check:ClassifierCheckImpl",
        Capability.STORED_SCORES: "truing.unlearning.recall.tofu_logs:LogCheckImpl",
    }
