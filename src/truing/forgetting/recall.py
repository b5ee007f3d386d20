"""The `recall` check. What it measures depends on the kind of subject."""

import pkgutil
from collections.abc import Mapping

from truing.core.components import Examination
from truing.core.evidence import Evidence, Trial
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Capability, Subject, Work
from truing.forgetting.settings import Recall

_EXAMINATIONS = {
    Capability.GENERATE: "truing.forgetting.recalling.examination:FactExamination",
    Capability.CLASSIFY: "truing.forgetting.classifiers.examination:ClassifierExamination",
    Capability.STORED_SCORES: "truing.forgetting.recalling.logs:LogExamination",
}


class RecallExamination:
    _inner: Examination

    def __init__(self, settings: Recall, scope: Scope) -> None:
        self._settings, self._scope = settings, scope

    def admit(self, subject: Subject) -> Mapping[str, Work]:
        if not hasattr(self, "_inner"):
            self._settings.refuse_options_of_other_kinds(subject)
            name = next(name for ability, name in _EXAMINATIONS.items() if ability in subject.capabilities)
            self._inner = pkgutil.resolve_name(name)(self._settings, self._scope)
        return self._inner.admit(subject)

    def measure(self, subject: Subject, evidence: Evidence) -> None:
        self._inner.measure(subject, evidence)

    def consult(self, evidence: Evidence) -> None:
        if consult := getattr(self._inner, "consult", None):
            consult(evidence)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        return self._inner.judge(trial, card)
