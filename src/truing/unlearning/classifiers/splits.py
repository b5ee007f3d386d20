"""The forget, retain and test rows of a classifier, and what their removal is meant to achieve."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from truing.core.errors import InputError, NotApplicable, Problems
from truing.core.scope import Scope
from truing.core.settings import source_name
from truing.core.wording import some
from truing.data.labelled import Labelled, read_labelled
from truing.models.classifiers.labels import class_numbers
from truing.models.classifiers.model import Classifier
from truing.unlearning.selection import matching, refuse_overlap, selected
from truing.unlearning.settings import Forget, Recall

Rows = Sequence[Labelled]

_MIN_GROUP_SIZE = 20


@dataclass(frozen=True)
class Splits:
    forget: Rows
    retain: Rows
    test: Rows
    in_group: frozenset[str]
    """The ids of the test rows that `--where` chooses too."""
    is_kept: Sequence[bool] = ()
    """For each row of `--data`, whether it is a retain row."""

    @property
    def rows(self) -> list[Labelled]:
        return [*self.forget, *self.retain, *self.test]

    def most_alike(self, test: Rows) -> Rows:
        """The test rows of the forget rows' group, if there are enough: it may be easier or harder than the rest."""
        return [row for row in test if row.id in self.in_group] if len(self.in_group) >= _MIN_GROUP_SIZE else test


@dataclass(frozen=True)
class Goal:
    kind: str
    """`classes` and `group` take an ability away. `rows` must come to look like rows that were never seen."""
    numbers: dict[str, int]
    """The output index of each label."""
    classes: frozenset[int]
    """The classes that a retrained model would never have seen."""

    def takes(self, row: Labelled, splits: Splits) -> bool:
        """Whether a test row belongs to the removed class or group."""
        return self.numbers[row.label] in self.classes or (self.kind == "group" and row.id in splits.in_group)


def read_splits(settings: Recall | Forget, scope: Scope) -> Splits:
    if settings.forget is None and settings.data is None:
        raise NotApplicable("Name what is to be forgotten: --forget F, or --data F with --where label=VALUE.")
    reader = partial(read_labelled, label=settings.label, inputs=settings.inputs)
    read: dict[str, Rows] = {}
    with Problems() as problems:
        for name in ("forget", "retain", "holdout", "data"):
            source = getattr(settings, name)
            read[name] = [] if source is None else problems.attempt(scope.read, name, source, reader) or []
    forget, retain, test, kept = read["forget"], read["retain"], read["holdout"], []
    if data := read["data"]:
        chosen = selected([row.record for row in data], settings.where, source_name(settings.data) or "")
        forget = [row for row, is_chosen in zip(data, chosen, strict=True) if is_chosen]
        retain = _without([row for row, is_chosen in zip(data, chosen, strict=True) if not is_chosen], forget, scope)
        keys = {row.key for row in retain}
        kept = [row.key in keys for row in data]
    going, staying = ([(row.key, row.record.place) for row in rows] for rows in (forget, retain))
    refuse_overlap(going, staying, "retain")
    test = _without(test, [*forget, *retain], scope, "test rows", "a training row")
    alike = matching([row.record for row in test], settings.where) if data else [False] * len(test)
    in_group = frozenset(row.id for row, is_alike in zip(test, alike, strict=True) if is_alike)
    if data:
        scope.read("where", "the rows of --data", lambda _: [chosen, sorted(in_group)])
    return Splits(forget, retain, test, in_group, kept)


def goal_of(splits: Splits, asked: str, model: Classifier, scope: Scope) -> Goal:
    if model.is_multi_label:
        raise InputError(f"{model.name} gives several labels to a row, and these figures need one. Give such a model.")
    numbers = class_numbers(splits.rows, model, scope.note)
    forgotten, kept = ({numbers[row.label] for row in rows} for rows in (splits.forget, splits.retain))
    if asked == "classes" and (both := [row for row in splits.retain if numbers[row.label] in forgotten]):
        raise both[0].record.error(f"class {both[0].label} is to go, and this is a retain row. Move it to the others.")
    if asked == "auto":
        is_whole = not forgotten & kept if kept else len(forgotten) == 1
        asked = "classes" if is_whole else "rows"
        if is_whole:
            names = some(sorted({row.label for row in splits.forget}))
            scope.note(f"No retain row has the label {names}, so the whole class is to go. If not, add --removal rows.")
    return Goal(asked, numbers, frozenset(forgotten - kept if kept or asked == "classes" else ()))


def _without(rows: Rows, others: Rows, scope: Scope, what: str = "other rows", other: str = "a row to forget") -> Rows:
    taken = {row.key for row in others}
    left = [row for row in rows if row.key not in taken]
    if rows and not left:
        raise InputError(f"Each of the {what} has the same input as {other}. Give rows that differ.")
    if len(left) < len(rows):
        scope.note(f"Left out {len(rows) - len(left):,} of the {what}, for having the same input as {other}.")
    return left
