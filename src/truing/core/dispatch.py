"""A check that measures different things on different kinds of subject."""

import pkgutil
from collections.abc import Mapping
from typing import Any, ClassVar

from truing.core.components import CheckImpl
from truing.core.evidence import Evidence, Trial
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Capability, Subject, Work


class ByCapability:
    """The first subject decides which examination runs. Its settings have `refuse_options_of_other_kinds`."""

    check_impls: ClassVar[Mapping[Capability, Any]]
    """As a component's `implementation`."""
    _inner: CheckImpl

    def __init__(self, settings: Any, scope: Scope) -> None:
        self._settings, self._scope = settings, scope

    def admit(self, subject: Subject) -> Mapping[str, Work]:
        if not hasattr(self, "_inner"):
            self._settings.refuse_options_of_other_kinds(subject)
            found = next(one for ability, one in self.check_impls.items() if ability in subject.capabilities)
            self._inner = (pkgutil.resolve_name(found) if isinstance(found, str) else found)(
                self._settings, self._scope
            )
        return self._inner.admit(subject)

    def measure(self, subject: Subject, evidence: Evidence) -> None:
        self._inner.measure(subject, evidence)

    def consult(self, evidence: Evidence) -> None:
        if consult := getattr(self._inner, "consult", None):
            consult(evidence)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        return self._inner.judge(trial, card)
