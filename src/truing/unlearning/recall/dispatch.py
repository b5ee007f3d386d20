"""The `recall` check. What it measures depends on the kind of subject."""

from typing import ClassVar

from truing.core.dispatch import ByCapability
from truing.core.subjects import Capability


class RecallExamination(ByCapability):
    examinations: ClassVar = {
        Capability.GENERATE: "truing.unlearning.recall.check:FactExamination",
        Capability.CLASSIFY: "truing.unlearning.classifiers.check:ClassifierExamination",
        Capability.STORED_SCORES: "truing.unlearning.recall.tofu_logs:LogExamination",
    }
