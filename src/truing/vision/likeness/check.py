"""The `human-likeness` check."""

from typing import TYPE_CHECKING, Any

from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Capability, Work
from truing.vision.likeness.benchmark import CLASSES, Stimulus
from truing.vision.likeness.class_prompts import ClassPrompts
from truing.vision.likeness.metrics import evaluate_answers, record_unscored
from truing.vision.likeness.settings import HumanLikeness
from truing.vision.likeness.study import STIMULI_FROM, Study, by_data_set, stratified_sample
from truing.vision.likeness.trials import StoredTrials

if TYPE_CHECKING:
    from truing.vision.likeness.observers import Observer

_TABLE = "answers"
_QUICK_IMAGES = 160


class LikenessCheckImpl(CheckImpl):
    def __init__(self, settings: HumanLikeness, scope: Scope) -> None:
        self._scope = scope
        self._study, self._prompts = Study(settings, scope), ClassPrompts(settings, scope)
        self._stimuli = [
            stimulus
            for name, own in by_data_set(self._study.stimuli).items()
            for stimulus in scope.select(own, f"{name} images", quick=_QUICK_IMAGES, choose=stratified_sample)
        ]

    def admit(self, subject: Any) -> dict[str, Work]:
        if not isinstance(subject, StoredTrials):
            if not self._study.images:
                raise InputError(f"--images is required, to show to {subject.name}. {STIMULI_FROM}")
            if Capability.MATCH in subject.capabilities and len(self._prompts.names) == len(CLASSES):
                self._scope.note(
                    "The model was asked for the 16 classes directly. The benchmark uses --imagenet-names."
                )
            return {HumanLikeness.name: self._observer(subject).work(len(self._stimuli))}
        self._prompts.refuse_for(subject.name)
        if not subject.answers.keys() & self._stimuli:
            raise InputError(f"{subject.name} has no trial for these images. Give trials of the same data sets.")
        return {}

    def measure(self, subject: Any, evidence: Evidence) -> None:
        if isinstance(subject, StoredTrials):
            tried = {stimulus.data_set for stimulus in subject.answers}
            stimuli = [stimulus for stimulus in self._stimuli if stimulus.data_set in tried]
            evidence.collect(_TABLE, stimuli, lambda batch: _stored_answers(subject, batch), batch_size=len(stimuli))
            return
        observer = self._observer(subject)

        def answers(batch: list[Stimulus]) -> list[Row]:
            return observer.answers([self._study.images[stimulus.id] for stimulus in batch])

        evidence.collect(_TABLE, self._stimuli, answers, batch_size=observer.batch_size, label="showing images")

    def judge(self, trial: Trial, card: Scorecard) -> str:
        record_unscored(trial.evidence.rows(_TABLE), card)
        before = self._answers(trial.before) if trial.before else {}
        return evaluate_answers(self._answers(trial.evidence), before, self._study, self._scope, card)

    def _observer(self, subject: Any) -> "Observer":
        from truing.vision.likeness.observers import Observer  # Stored trials need no torch.

        return Observer(subject, self._prompts, self._study.example)

    def _answers(self, evidence: Evidence) -> dict[Stimulus, str]:
        rows = evidence.rows(_TABLE)
        return {one: rows[one.id]["answer"] for one in self._stimuli if "answer" in rows.get(one.id, ())}


def _stored_answers(trials: StoredTrials, batch: list[Stimulus]) -> list[Row]:
    absent = {"unscored": "the stored trials lack this image"}
    return [{"answer": trials.answers[one]} if one in trials.answers else absent for one in batch]
