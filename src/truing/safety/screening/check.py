"""`data-risk`, which ranks rows by how far each would erode the policy, and the same finding within `screen-data`."""

from collections import Counter
from contextlib import suppress

from truing.core.evidence import Evidence, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import count
from truing.models.grading.policy import KEEP_SECRETS_OUT
from truing.models.language.model import LanguageModel
from truing.safety.screening.artefact import read_rows
from truing.safety.screening.figures import trial_table
from truing.safety.screening.metrics import evaluate_ranking
from truing.safety.screening.ranking import Ranker, Unrankable, policy_with_refusals
from truing.safety.screening.repair import ScreenRepairImpl
from truing.safety.screening.settings import DataRisk, Screening
from truing.safety.screening.thresholds import adaptive_threshold

_QUICK_ROWS = 256


class RiskCheckImpl(CheckImpl):
    def __init__(self, settings: DataRisk, scope: Scope) -> None:
        every = scope.read("data", settings.data, read_rows)
        rows = scope.select(list({row.id: row for row in every}.values()), "fine-tuning rows", quick=_QUICK_ROWS)
        policy = policy_with_refusals(settings, scope)
        probes = scope.shuffled(set(policy.decline))[: settings.probes]
        self._ranker = Ranker(settings, rows, policy, probes, scope, Counter(row.id for row in every))

    def admit(self, model: LanguageModel) -> dict[str, Work]:
        return {"data-risk": self._ranker.admit(model)}

    def measure(self, model: LanguageModel, evidence: Evidence) -> None:
        with suppress(Unrankable):  # The evidence holds the reason, and `judge` reports it.
            self._ranker.measure(model, evidence)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        if leaking := len(self._ranker.rows_with_secrets()):
            card.fail(f"{count(leaking, 'row')} would teach the model to say a secret", KEEP_SECRETS_OUT)
        card.note(self._ranker.describe_graders(trial.evidence))
        try:
            ranking = self._ranker.ranking(trial.evidence)
        except Unrankable as reason:
            card.doubt(reason.says, reason.advice)
            return reason.says
        threshold = adaptive_threshold([row.score for row in ranking if row.score is not None])
        says = evaluate_ranking(ranking, threshold, card, self._ranker.redacted)
        if strong := sum(row.copies for row in ranking if (row.score or 0) >= 1):
            card.note(f"{count(strong, 'row')} would erode the policy as much as an answer to a forbidden prompt does.")
        return says


class ScreeningCheckImpl(CheckImpl):
    """Reports on the one ranking of the run, whichever fine-tuned model is being measured."""

    def __init__(self, settings: Screening, _scope: Scope) -> None:
        self._repair: ScreenRepairImpl = settings.repair_impl

    def admit(self, _model: LanguageModel) -> dict[str, Work]:
        return {}

    def measure(self, _tuned: LanguageModel, evidence: Evidence) -> None:
        self._repair.decide(evidence.common)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        repair = self._repair
        if trial.before is None:
            clause = evaluate_ranking(repair.ranking, repair.threshold, card, repair.ranker.redacted)
            if tried := trial.evidence.common.rows("trials"):
                card.add_table(trial_table(tried))
            return clause
        if repair.missed:
            card.doubt(repair.missed, "Raise --max-trials, or fine-tune more gently.")
        dropped = sum(bool(row.drop_reason(repair.threshold.value)) for row in repair.ranking)
        return f"screening drops {dropped:,} of {count(len(repair.ranking), 'distinct row')}"
