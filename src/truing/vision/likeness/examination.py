"""The `human-likeness` check."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row, Trial
from truing.core.scope import Scope
from truing.core.scorecard import MOST_UNSCORED, Scorecard, finite
from truing.core.subjects import Capability, Work
from truing.core.wording import count, number, some
from truing.vision.likeness import exhibits
from truing.vision.likeness.benchmark import CLASSES, DATA_SETS, Stimulus
from truing.vision.likeness.scores import Cell, Score, cells_of, change_in, figures_of, human_figures, items_of
from truing.vision.likeness.settings import HumanLikeness
from truing.vision.likeness.study import STIMULI_FROM, Study, by_data_set, evenly
from truing.vision.likeness.trials import StoredTrials
from truing.vision.likeness.wording import Wording

if TYPE_CHECKING:
    from truing.vision.likeness.observers import Observer

_TABLE = "answers"
_QUICK_IMAGES = 160
_FEWEST_IN_A_CELL = 16
_CHANGES = {"consistency_change": "error_consistency", "accuracy_change": "accuracy"}
_ADVICE = {
    "error_consistency": "Try truing repair low-pass.",
    "shape_bias": "Try truing repair low-pass.",
    "consistency_change": "Try another --method or other widths. A filter does not help every model.",
    "accuracy_change": "Use a milder filter: a smaller --sigma, a larger --size or fewer --steps.",
}


class LikenessExamination:
    def __init__(self, settings: HumanLikeness, scope: Scope) -> None:
        self._scope = scope
        self._study, self._wording = Study(settings, scope), Wording(settings, scope)
        self._stimuli = [
            stimulus
            for name, own in by_data_set(self._study.stimuli).items()
            for stimulus in scope.select(own, f"{name} images", quick=_QUICK_IMAGES, choose=evenly)
        ]

    def admit(self, subject: Any) -> dict[str, Work]:
        if not isinstance(subject, StoredTrials):
            if not self._study.images:
                raise InputError(f"--images is required, to show to {subject.name}. {STIMULI_FROM}")
            if Capability.MATCH in subject.capabilities and len(self._wording.names) == len(CLASSES):
                self._scope.note("The model was asked for the 16 classes directly. The benchmark uses --class-names.")
            return {HumanLikeness.name: self._observer(subject).work(len(self._stimuli))}
        self._wording.refuse_for(subject.name)
        if not subject.answers.keys() & self._stimuli:
            raise InputError(f"{subject.name} has no trial for these images. Give trials of the same data sets.")
        return {}

    def measure(self, subject: Any, evidence: Evidence) -> None:
        if isinstance(subject, StoredTrials):
            tried = {stimulus.data_set for stimulus in subject.answers}
            stimuli = [stimulus for stimulus in self._stimuli if stimulus.data_set in tried]
            evidence.collect(_TABLE, stimuli, lambda batch: _looked_up(subject, batch), batch_size=len(stimuli))
            return
        observer = self._observer(subject)

        def answers(batch: list[Stimulus]) -> list[Row]:
            return observer.answers([self._study.images[stimulus.id] for stimulus in batch])

        evidence.collect(_TABLE, self._stimuli, answers, batch_size=observer.batch_size, label="showing images")

    def judge(self, trial: Trial, card: Scorecard) -> str:
        rows, answers = trial.evidence.rows(_TABLE), self._answers(trial.evidence)
        faults = {id: row["unscored"] for id, row in rows.items() if "unscored" in row}
        for id, fault in faults.items():
            card.item(id, unscored=fault)
        if faults:
            card.note(f"Unscored: {some(list(faults), 5)}. For the first, {next(iter(faults.values()))}.")
        if len(faults) > MOST_UNSCORED * len(rows):
            card.doubt(
                f"{len(faults):,} of {count(len(rows), 'image')} could not be scored", "The evidence gives each reason."
            )
        if not answers:
            return "no image could be scored"
        cells = cells_of(list(answers), self._study.people)
        model, people = figures_of(cells, answers), human_figures(cells, self._study.people)
        for name, score in model.items():
            if name != "shape_bias" or any(stimulus.texture for stimulus in answers):
                card.add(name, score.estimate, control=finite(people[name].estimate.value), advice=_ADVICE.get(name))
        for stimulus, answer in answers.items():
            card.item(stimulus.id, answer=answer, category=stimulus.category, object=stimulus.text)
        for shown, row in items_of(model).items():
            card.item(f"object {shown}", row["values"], weights=row["weights"])
        self._doubt(card, cells, model)
        before = self._answers(trial.before) if trial.before else {}
        changes = self._compare(before, answers, card)
        exhibits.show(card, self._study, cells, model, people, answers, before, self._scope)
        return _headline(model, people, answers) + changes

    def _observer(self, subject: Any) -> "Observer":
        from truing.vision.likeness.observers import Observer  # Stored trials need no torch.

        return Observer(subject, self._wording, self._study.example)

    def _answers(self, evidence: Evidence) -> dict[Stimulus, str]:
        rows = evidence.rows(_TABLE)
        return {one: rows[one.id]["answer"] for one in self._stimuli if "answer" in rows.get(one.id, ())}

    def _compare(self, before: Mapping[Stimulus, str], after: Mapping[Stimulus, str], card: Scorecard) -> str:
        """On the images that both sides scored."""
        shared = [stimulus for stimulus in after if stimulus in before]
        if not shared:
            return ""
        cells = cells_of(shared, self._study.people)
        sides = ({stimulus: side[stimulus] for stimulus in shared} for side in (before, after))
        old, new = (figures_of(cells, side) for side in sides)
        for name, metric in _CHANGES.items():
            card.add(name, change_in(metric, old, new), advice=_ADVICE[name])
        gain, cost = (card.metrics[name] for name in _CHANGES)
        return (
            f"; error consistency changed by {_kappa(gain.value, '+')} and accuracy by {number(cost.value, cost.unit)}"
        )

    def _doubt(self, card: Scorecard, cells: list[Cell], model: Mapping[str, Score]) -> None:
        present = {cell.stimuli[0].data_set for cell in cells}
        scored = sum(len(cell.stimuli) for cell in cells)
        if present != set(DATA_SETS) or scored < len(self._study.stimuli):
            what = f"{count(scored, 'image')} of {some(sorted(present), 3)}"
            card.note(
                f"This is no leaderboard score, which takes all of the benchmark's 17 data sets: it is of {what}."
            )
        if (smallest := min(len(cell.stimuli) for cell in cells)) < _FEWEST_IN_A_CELL:
            advice = f"Give each condition of each data set at least {_FEWEST_IN_A_CELL} images, or raise --limit."
            card.doubt(f"one condition has only {count(smallest, 'image')}, too few for error consistency", advice)
        accuracy = model["accuracy"].estimate
        if (accuracy.interval() or (0, 0))[0] <= 1 / len(CLASSES):
            advice = "Check the order of the model's classes and its preprocessing, or use a milder filter or step."
            card.doubt(f"its accuracy of {number(accuracy.value, 'share')} is not clearly above guessing", advice)


def _looked_up(trials: StoredTrials, batch: list[Stimulus]) -> list[Row]:
    absent = {"unscored": "the stored trials lack this image"}
    return [{"answer": trials.answers[one]} if one in trials.answers else absent for one in batch]


def _headline(model: Mapping[str, Score], people: Mapping[str, Score], answers: Mapping[Stimulus, str]) -> str:
    own, theirs = ({name: finite(score.estimate.value) for name, score in side.items()} for side in (model, people))
    words = f"error consistency with people is {_kappa(own['error_consistency'])}"
    words += (
        f" ({_kappa(theirs['error_consistency'])} among them), at an accuracy of {number(own['accuracy'], 'share')}"
    )
    if own["shape_bias"] is None:
        return words
    shape, texture = exhibits.cue_totals({stimulus: [answer] for stimulus, answer in answers.items()})
    cues = f"{shape:,} answers by shape, {texture:,} by texture"
    return f"{words}; shape bias is {number(own['shape_bias'], 'share')} ({cues})"


def _kappa(value: float | None, sign: str = "") -> str:
    return "n/a" if value is None else f"{value:{sign}.3f}"
