"""The psychophysics study: human observers' answers, joined to the images that they saw."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from truing.core.errors import InputError, Problems
from truing.core.grouping import group_by
from truing.core.scope import Scope
from truing.core.wording import count, listed, some
from truing.data.images import Image, image_files, read_image
from truing.vision.likeness import benchmark
from truing.vision.likeness.benchmark import Stimulus
from truing.vision.likeness.settings import StudyOptions
from truing.vision.likeness.trials import WHERE_FROM, read_people

STIMULI_FROM = "github.com/rgeirhos/texture-vs-shape has three sets, and model-vs-human downloads all 17."


class Study:
    """Holds the stimuli that count, and with `--images`, only those that are there."""

    def __init__(self, settings: StudyOptions, scope: Scope) -> None:
        self._scope = scope
        with Problems() as problems:
            if settings.humans is None:
                problems.add(f"--humans is required. {WHERE_FROM}")
            if settings.images is not None and not (isinstance(settings.images, Path) and settings.images.is_dir()):
                problems.add(f"--images: {settings.images!s:.200} is no folder. Give the folder of the stimuli.")
        self.people: dict[Stimulus, dict[str, str]] = defaultdict(dict)
        for person, answers in scope.read("humans", settings.humans, read_people):
            for stimulus, answer in answers:
                self.people[stimulus][person] = answer
        self.images: dict[str, Image] = {}
        shown = sorted(self.people)
        if settings.images is not None:
            files = self._files_in(settings.images)
            shown = sorted(files)
            self.images = scope.read("images", settings.images, lambda _: _read(files))
        self.stimuli = [stimulus for stimulus in shown if stimulus.counts]
        if not self.stimuli:
            raise InputError("All of these images are of conditions that the benchmark leaves out. Give others.")
        if left_out := len(shown) - len(self.stimuli):
            scope.note(f"Left out {count(left_out, 'image')} of conditions that the benchmark leaves out.")

    @cached_property
    def example(self) -> Image:
        """An image that can be read."""
        if sound := next((image for image in self.images.values() if image.fault() is None), None):
            return sound
        raise InputError(f"None of the images can be read. {next(iter(self.images.values())).fault()}.")

    def _files_in(self, folder: Path) -> dict[Stimulus, Path]:
        by_name = group_by(self.people, lambda stimulus: stimulus.name)
        data_sets = {stimulus.data_set for stimulus in self.people} | set(benchmark.DATA_SETS)
        above = folder.resolve()
        files: dict[Stimulus, Path] = {}
        unseen = []
        for file in image_files(folder):
            parts = (above / file.relative_to(folder)).parent.parts
            within = next((name for name in map(benchmark.data_set_of, reversed(parts)) if name in data_sets), None)
            named = by_name.get(benchmark.image_name(file.name), [])
            fitting = [one for one in named if within in (None, one.data_set)]
            if len({one.data_set for one in fitting}) > 1:
                names = listed(sorted({one.data_set for one in fitting}), " or ")
                raise InputError(f"{file} could be of {names}. Put it in a folder named after its data set.")
            if len(fitting) > 1:
                hints = (*parts, *file.stem.split("_")[3:4])  # The benchmark's own names hold the condition fourth.
                told = {benchmark.condition_of(fitting[0].data_set, hint) for hint in hints}
                fitting = [one for one in fitting if one.condition in told]
            if len(fitting) != 1:
                unseen.append(file.relative_to(folder).as_posix())
            elif (first := files.setdefault(fitting[0], file)) != file:
                raise InputError(f"{first} and {file} are both {fitting[0].id}. Remove one.")
        if not files:
            found = f"such as {unseen[0]}" if unseen else "and it has none"
            raise InputError(f"--humans has no trial for the images in {folder}, {found}. {STIMULI_FROM}")
        if unseen:
            self._scope.note(f"Left out {count(len(unseen), 'image')} that no person saw: {some(unseen, 3)}.")
        present = {stimulus.data_set for stimulus in files}
        if absent := [one.id for one in self.people if one.counts and one.data_set in present and one not in files]:
            self._scope.note(
                f"--images lacks {count(len(absent), 'image')} that people saw: {some(sorted(absent), 3)}."
            )
        return files


def by_data_set(stimuli: Sequence[Stimulus]) -> dict[str, list[Stimulus]]:
    return dict(sorted(group_by(stimuli, lambda stimulus: stimulus.data_set).items()))


def stratified_sample(shuffled: list[Stimulus], size: int) -> list[Stimulus]:
    """As many of each condition as of any other, and within it, of each class."""
    seen: Counter[Any] = Counter()
    ranks = {}
    for stimulus in shuffled:
        seen[group := (stimulus.condition, stimulus.category)] += 1
        seen[turn := (stimulus.condition, seen[group])] += 1
        ranks[stimulus] = (seen[group], seen[turn])
    return sorted(shuffled, key=ranks.__getitem__)[:size]


def _read(files: dict[Stimulus, Path]) -> dict[str, Image]:
    return {
        stimulus.id: read_image(file, str(file), lenient=True) for stimulus, file in files.items() if stimulus.counts
    }
