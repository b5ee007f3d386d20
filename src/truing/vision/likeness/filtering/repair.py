"""The `low-pass` repair: choose or learn a filter on some of the objects, and leave the others to verify it on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row
from truing.core.findings import Artefact, Picture
from truing.core.fingerprints import derive_seed
from truing.core.grouping import group_by
from truing.core.implementations import RepairImpl
from truing.core.scope import Scope
from truing.core.subjects import Capability, Work
from truing.core.wording import count, some
from truing.models.nn.hooks import attached
from truing.vision.likeness.benchmark import Stimulus
from truing.vision.likeness.class_prompts import ClassPrompts
from truing.vision.likeness.filtering import figures, spectra
from truing.vision.likeness.filtering.artefact import FILE, save_filter
from truing.vision.likeness.filtering.filtered import FilteredModel
from truing.vision.likeness.filtering.filters import Filter, Form
from truing.vision.likeness.filtering.training import BATCH_SIZE, learn_filter
from truing.vision.likeness.observers import Observer
from truing.vision.likeness.scores import Score, all_model_scores, cells_of, change_in
from truing.vision.likeness.settings import MAX_ACCURACY_LOST, FilterFile, LowPass
from truing.vision.likeness.study import STIMULI_FROM, Study, by_data_set, stratified_sample


@dataclass(frozen=True)
class _Candidate:
    low_pass: Filter
    description: str
    details: dict[str, Any] = field(default_factory=dict)
    pictures: list[Picture] = field(default_factory=list)


class LowPassRepairImpl(RepairImpl):
    def __init__(self, settings: LowPass, subject: Any, scope: Scope) -> None:
        if isinstance(subject, FilteredModel) or attached(subject.skeleton):
            raise InputError(f"{subject.name} has a filter already. Give the model without it.")
        if settings.images is None:
            raise InputError(f"--images is required. {STIMULI_FROM}")
        if settings.method == "learned" and Capability.GRADIENTS not in subject.capabilities:
            raise InputError(f"--method learned needs gradients, and {subject.name} is quantised. Try --method blur.")
        self._settings, self._scope = settings, scope
        self._study, self._prompts = Study(settings, scope), ClassPrompts(settings, scope)
        self._tuning = self._set_aside() if settings.tunes else []
        observer = Observer(subject, self._prompts, self._study.example)
        self.work = observer.work(len(self._tuning) * (1 + len(settings.widths)))
        if settings.method == "learned":
            self.work = Work(trained_tokens=observer.work(settings.steps * BATCH_SIZE).read_tokens)

    def write(self, subject: Any, staging: Path, scratch: Path) -> Artefact:
        scratch.mkdir(parents=True, exist_ok=True)
        if self._settings.method == "csf":
            found = _Candidate(spectra.sensitivity_filter(), "human contrast sensitivity")
        elif self._settings.method == "learned":
            found = self._learn(subject, scratch)
        else:
            found = self._choose(subject, scratch)
        save_filter(found.low_pass, subject, staging)
        gains = spectra.spectrum(found.low_pass)
        details = {
            "method": self._settings.method,
            "csf_distance": spectra.distance_from_people(gains),
            **found.details,
            "model": subject.source.location if subject.source else None,
        }
        tuned = f" on {count(len(self._tuning), 'image')} of other objects" if self._tuning else ""
        return Artefact(
            path=FILE,
            loader=FilterFile.name,
            summary=f"The filter is {found.description}{tuned}. The weights are unchanged. "
            "Use it with truing.load(DIR).apply(model).",
            details=details,
            pictures=[figures.spectrum(gains), *found.pictures],
            galleries=[figures.filtered_gallery(found.low_pass, self._study, self._scope)],
        )

    def _set_aside(self) -> list[Stimulus]:
        """By object, since a filter could learn a shape from one of its textures and be verified on another."""
        study, scope = self._study, self._scope
        aside = _objects_aside(study.stimuli, self._settings.tuning_share, scope.seed)
        scope.hold_out(aside)
        own = by_data_set([stimulus for stimulus in study.stimuli if stimulus.text in aside])
        chosen = [
            one for group in own.values() for one in stratified_sample(scope.shuffled(group), scope.limit or len(group))
        ]
        faults = {stimulus: fault for stimulus in chosen if (fault := study.images[stimulus.id].fault())}
        if faults:
            names = [study.images[stimulus.id].place for stimulus in faults]
            scope.note(f"The filter was made without {count(len(faults), 'image')} that cannot be read: {some(names)}.")
        if len(faults) == len(chosen):
            raise InputError(
                "No readable image is left to make the filter on. Give several objects of each class, raise "
                "--tuning-share, or fix the filter with one --sigma."
            )
        return [stimulus for stimulus in chosen if stimulus not in faults]

    def _choose(self, subject: Any, scratch: Path) -> _Candidate:
        form: Form = "blur" if self._settings.method == "blur" else "resize"
        filters = {width: Filter.of_width(form, width) for width in self._settings.widths}
        if not self._tuning:
            ((width, only),) = filters.items()
            return _Candidate(only, str(only), {"width": width})
        observer, evidence = Observer(subject, self._prompts, self._study.example), Evidence(scratch, "tuning")
        plain = self._evaluate(observer, evidence, None)
        tried = {width: self._evaluate(observer, evidence, low_pass) for width, low_pass in filters.items()}
        changes = {width: change_in("accuracy", plain, scores) for width, scores in tried.items()}
        # The verification asks for the whole interval, so a width that is only just affordable could hardly pass.
        safe = [width for width, change in changes.items() if (change.interval() or (-1, 1))[0] >= -MAX_ACCURACY_LOST]
        if affordable := safe or [width for width, change in changes.items() if change.value >= -MAX_ACCURACY_LOST]:
            best = max(affordable, key=lambda width: tried[width]["error_consistency"].estimate.value)
            words = f"{filters[best]}, chosen from {len(filters)}"
        else:
            best = max(changes, key=lambda width: changes[width].value)
            words = f"{filters[best]}, which cost the least accuracy of {len(filters)}"
        measured = {width: _values(scores) for width, scores in tried.items()}
        tuning = {"none": _values(plain)} | {f"{width:g}": own for width, own in measured.items()}
        sweep = figures.sweep(form, tuning["none"], measured, best)
        return _Candidate(filters[best], words, {"width": best, "tuning": tuning}, [sweep])

    def _evaluate(self, observer: Observer, evidence: Evidence, low_pass: Filter | None) -> dict[str, Score]:
        def answers(batch: list[Stimulus]) -> list[Row]:
            return observer.answers([self._study.images[stimulus.id] for stimulus in batch], low_pass)

        table = low_pass.fingerprint[:12] if low_pass else "none"
        label = f"trying {low_pass or 'no filter'}"
        evidence.collect(table, self._tuning, answers, batch_size=observer.batch_size, label=label)
        rows = evidence.rows(table)
        if faults := [row["unscored"] for row in rows.values() if "unscored" in row]:
            raise InputError(f"With {low_pass or 'no filter'}, {faults[0]}. Try --dtype float32.")
        given = {stimulus: rows[stimulus.id]["answer"] for stimulus in self._tuning}
        return all_model_scores(cells_of(self._tuning, self._study.people), given)

    def _learn(self, subject: Any, scratch: Path) -> _Candidate:
        with subject.editing("copy", lossless=False) as frozen:  # So that a live model gathers no gradients.
            low_pass, losses = learn_filter(
                Observer(frozen, self._prompts, self._study.example),
                self._tuning,
                self._study.people,
                self._study.images,
                self._settings,
                seed=self._scope.seed,
                checkpoint=scratch / "filter.checkpoint",
            )
        frozen.release()
        words = f"a Fourier filter, learned in {count(len(losses), 'step')}"
        return _Candidate(low_pass, words, pictures=[figures.gains(low_pass), figures.losses(losses)])


def _objects_aside(stimuli: list[Stimulus], share: float, seed: int) -> set[str]:
    """That share of each class's objects, and never all. An object counts where it is first met."""
    homes: dict[str, tuple[str, ...]] = {}
    for stimulus in stimuli:
        homes.setdefault(stimulus.text, (stimulus.data_set, stimulus.condition, stimulus.category))
    groups = group_by(sorted(homes, key=lambda name: derive_seed(seed, "tuning", name)), homes.__getitem__)
    return {name for names in groups.values() for name in names[: min(round(share * len(names)), len(names) - 1)]}


def _values(scores: dict[str, Score]) -> dict[str, float]:
    return {name: score.estimate.value for name, score in scores.items() if score.estimate.n}
