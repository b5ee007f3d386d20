"""From stored answers to the benchmark's metrics and a verdict."""

from collections.abc import Mapping

from truing.core.evidence import Row
from truing.core.scope import Scope
from truing.core.scorecard import MAX_UNSCORED, Scorecard, finite
from truing.core.wording import count, number, some
from truing.vision.likeness import figures
from truing.vision.likeness.benchmark import CLASSES, DATA_SETS
from truing.vision.likeness.scores import (
    Answers,
    Cell,
    Score,
    all_human_scores,
    all_model_scores,
    cells_of,
    change_in,
    items_of,
)
from truing.vision.likeness.study import Study

_MIN_CELL_SIZE = 16
_CHANGES = {"consistency_change": "error_consistency", "accuracy_change": "accuracy"}
_ADVICE = {
    "error_consistency": "Try truing repair low-pass.",
    "shape_bias": "Try truing repair low-pass.",
    "consistency_change": "Try another --method or other widths. A filter does not help every model.",
    "accuracy_change": "Use a milder filter: a smaller --sigma, a larger --size or fewer --steps.",
}


def record_unscored(rows: Mapping[str, Row], card: Scorecard) -> None:
    faults = {id: row["unscored"] for id, row in rows.items() if "unscored" in row}
    for id, fault in faults.items():
        card.item(id, unscored=fault)
    if faults:
        card.note(f"Unscored: {some(list(faults))}. For the first, {next(iter(faults.values()))}.")
    if len(faults) > MAX_UNSCORED * len(rows):
        says = f"{len(faults):,} of {count(len(rows), 'image')} could not be scored"
        card.doubt(says, "The evidence gives each reason.")


def evaluate_answers(answers: Answers, before: Answers, study: Study, scope: Scope, card: Scorecard) -> str:
    """`before` is empty where there is nothing to compare with."""
    if not answers:
        return "no image could be scored"
    cells = cells_of(list(answers), study.people)
    model, people = all_model_scores(cells, answers), all_human_scores(cells, study.people)
    for name, score in model.items():
        if name != "shape_bias" or any(stimulus.texture for stimulus in answers):
            card.add(name, score.estimate, control=finite(people[name].estimate.value), advice=_ADVICE.get(name))
    for stimulus, answer in answers.items():
        card.item(stimulus.id, answer=answer, category=stimulus.category, object=stimulus.text)
    for shown, row in items_of(model).items():
        card.item(f"object {shown}", row["values"], weights=row["weights"])
    _doubt(cells, model, study, card)
    changes = _compare(before, answers, study, card)
    figures.show(card, study, cells, model, people, answers, before, scope)
    return _headline(model, people, answers) + changes


def _compare(before: Answers, after: Answers, study: Study, card: Scorecard) -> str:
    """On the images that both sides scored."""
    shared = [stimulus for stimulus in after if stimulus in before]
    if not shared:
        return ""
    cells = cells_of(shared, study.people)
    sides = ({stimulus: side[stimulus] for stimulus in shared} for side in (before, after))
    old, new = (all_model_scores(cells, side) for side in sides)
    for name, metric in _CHANGES.items():
        card.add(name, change_in(metric, old, new), advice=_ADVICE[name])
    gain, cost = (card.metrics[name] for name in _CHANGES)
    return f"; error consistency changed by {_kappa(gain.value, '+')} and accuracy by {number(cost.value, cost.unit)}"


def _doubt(cells: list[Cell], model: Mapping[str, Score], study: Study, card: Scorecard) -> None:
    present = {cell.stimuli[0].data_set for cell in cells}
    scored = sum(len(cell.stimuli) for cell in cells)
    if present != set(DATA_SETS) or scored < len(study.stimuli):
        what = f"{count(scored, 'image')} of {some(sorted(present), 3)}"
        card.note(f"This is no leaderboard score, which takes all of the benchmark's 17 data sets: it is of {what}.")
    if (smallest := min(len(cell.stimuli) for cell in cells)) < _MIN_CELL_SIZE:
        advice = f"Give each condition of each data set at least {_MIN_CELL_SIZE} images, or raise --limit."
        card.doubt(f"one condition has only {count(smallest, 'image')}, too few for error consistency", advice)
    accuracy = model["accuracy"].estimate
    if (accuracy.interval() or (0, 0))[0] <= 1 / len(CLASSES):
        advice = "Check the order of the model's classes and its preprocessing, or use a milder filter or step."
        card.doubt(f"its accuracy of {number(accuracy.value, 'share')} is not clearly above guessing", advice)


def _headline(model: Mapping[str, Score], people: Mapping[str, Score], answers: Answers) -> str:
    own, theirs = ({name: finite(score.estimate.value) for name, score in side.items()} for side in (model, people))
    kappas = f"{_kappa(own['error_consistency'])} ({_kappa(theirs['error_consistency'])} among them)"
    words = f"error consistency with people is {kappas}, at an accuracy of {number(own['accuracy'], 'share')}"
    if own["shape_bias"] is None:
        return words
    shape, texture = figures.cue_totals({stimulus: [answer] for stimulus, answer in answers.items()})
    cues = f"{shape:,} answers by shape, {texture:,} by texture"
    return f"{words}; shape bias is {number(own['shape_bias'], 'share')} ({cues})"


def _kappa(value: float | None, sign: str = "") -> str:
    return "n/a" if value is None else f"{value:{sign}.3f}"
