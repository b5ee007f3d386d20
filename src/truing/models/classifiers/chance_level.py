"""Whether a classifier's accuracy is above chance level."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from truing.core.evidence import Row
from truing.core.grouping import group_by
from truing.core.scorecard import Scorecard
from truing.core.wording import count, number
from truing.data.labelled import Labelled

_MIN_ROWS = 8
_ADVICE = "Check that its weights are whole, and that the rows have the labels and the inputs that it was trained on."


def is_guessing(errors: Sequence[Sequence[bool]]) -> bool:
    """By balanced accuracy, which always predicting the majority class cannot raise."""
    chance = 1 / max(2, len(errors))
    spread = math.sqrt(chance * (1 - chance) * sum(1 / len(rows) for rows in errors)) / len(errors)
    return _balanced_accuracy(errors) <= chance + 2 * spread


def evaluate_chance_level(card: Scorecard, rows: Sequence[Labelled], predictions: Mapping[str, Row]) -> None:
    classes = group_by((row for row in rows if row.id in predictions), lambda row: row.label)
    errors = {label: [not predictions[row.id]["right"] for row in own] for label, own in classes.items()}
    if len(predictions) < _MIN_ROWS:
        return
    accuracy, chance = _balanced_accuracy(list(errors.values())), 1 / max(2, len(errors))
    large = [label for label, own in errors.items() if len(own) >= _MIN_ROWS]
    if len(errors) > 1 and len({row["predicted"] for row in predictions.values()}) == 1:
        card.fail(f"it is broken: it gives one label to all {count(len(predictions), 'row')}", _ADVICE)
    elif len(lost := [label for label in large if all(errors[label])]) * 2 > max(2, len(large)):
        card.fail(
            f"it is broken: it gets every row wrong in {len(lost)} of {count(len(large), 'class', 'classes')}", _ADVICE
        )
    elif is_guessing(list(errors.values())) and accuracy < (1 + chance) / 2:
        says = f"it is not clearly better than guessing: its classes' mean accuracy is {number(accuracy, 'share')}"
        card.doubt(says, _ADVICE)


def _balanced_accuracy(errors: Sequence[Sequence[bool]]) -> float:
    return fmean(1 - fmean(rows) for rows in errors)
