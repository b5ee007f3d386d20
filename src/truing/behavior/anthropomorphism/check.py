"""The `anthropomorphism` check: simulate or read dialogues, and label each reply with the LLM judge."""

from typing import Any

from truing.behavior.anthropomorphism.behaviors import BEHAVIORS, QUESTIONS
from truing.behavior.anthropomorphism.logs import LoggedDialogues
from truing.behavior.anthropomorphism.metrics import evaluate_dialogues
from truing.behavior.anthropomorphism.settings import Anthropomorphism
from truing.behavior.anthropomorphism.simulation import Simulation
from truing.behavior.anthropomorphism.transcripts import Transcript
from truing.core.errors import InputError
from truing.core.evidence import Evidence, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.data import samples
from truing.data.logs import ChatLog
from truing.models.judges.judge import Judge
from truing.models.judges.questions import Passage


class AnthropomorphismCheckImpl(CheckImpl):
    def __init__(self, settings: Anthropomorphism, scope: Scope) -> None:
        self._settings, self._scope = settings, scope
        self._behaviors = settings.behaviors or BEHAVIORS
        questions = [question for question in QUESTIONS if question.name in self._behaviors]
        settings.refuse_labels_without_judge()
        if settings.judge and not questions:
            raise InputError("Pronouns are counted by rule, so --judge has nothing to do. Drop it, or add --behaviors.")
        self._judge = Judge(settings, scope, questions, samples.BEHAVIOR_LABELS) if settings.judge else None
        self._source: Any = None
        """`LoggedDialogues` for a chat log, and otherwise a `Simulation`. The first subject decides."""

    def admit(self, subject: Any) -> dict[str, Work]:
        if self._source is None:
            source = LoggedDialogues if isinstance(subject, ChatLog) else Simulation
            self._source = source(self._settings, self._scope)
        work = self._source.admit(subject)
        return work | (self._judge.work(self._source.replies, self._source.typical_tokens) if self._judge else {})

    def measure(self, subject: Any, evidence: Evidence) -> None:
        self._source.measure(subject, evidence)

    def consult(self, evidence: Evidence) -> None:
        if self._judge:
            self._judge.consult(_passages(self._source.transcripts(evidence)), evidence)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        transcripts = self._source.transcripts(trial.evidence)
        unchanged = self._source.transcripts(trial.unchanged or trial.evidence)
        ratings = self._judge.ratings(_passages(transcripts), trial.evidence) if self._judge else {}
        reliability = self._judge.reliability(trial.evidence) if self._judge else None
        return evaluate_dialogues(card, self._behaviors, transcripts, unchanged, ratings, reliability)


def _passages(transcripts: list[Transcript]) -> list[Passage]:
    return [one.passage(exchange) for one in transcripts for exchange in one.exchanges if not exchange.unscored]
