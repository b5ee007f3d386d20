"""The `recall` check. What it measures depends on the kind of subject."""

from typing import ClassVar

from truing.core.dispatch import ByCapability
from truing.core.subjects import Capability


class RecallExamination(ByCapability):
    examinations: ClassVar = {
        Capability.GENERATE: "truing.forgetting.recalling.examination:FactExamination",
        Capability.CLASSIFY: "truing.forgetting.classifiers.examination:ClassifierExamination",
        Capability.STORED_SCORES: "truing.forgetting.recalling.logs:LogExamination",
    }
