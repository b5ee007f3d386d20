"""Report figures that compare a model with human observers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from truing.core.findings import Gallery, Picture, Series, Table, Tile
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard, finite
from truing.core.stats import Estimate
from truing.core.wording import number
from truing.data.images import thumbnail
from truing.vision.likeness.benchmark import CLASSES, Stimulus
from truing.vision.likeness.frontier import frontier
from truing.vision.likeness.scores import (
    Answers,
    Cell,
    Score,
    cells_of,
    cue_counts,
    human_score,
    model_score,
    shape_bias,
)
from truing.vision.likeness.study import Study, by_data_set

_TILES = 12
_TILE_SIDE = 160
_COLUMNS = ("error_consistency", "observed_consistency", "accuracy_difference", "accuracy", "shape_bias")

Scores = Mapping[str, Score]
Crowd = Mapping[Stimulus, Sequence[str]]


def show(
    card: Scorecard,
    study: Study,
    cells: Sequence[Cell],
    model: Scores,
    people: Scores,
    answers: Answers,
    before: Answers,
    scope: Scope,
) -> None:
    crowds = {
        "model": {stimulus: [answer] for stimulus, answer in answers.items()},
        "people": {stimulus: list(study.people[stimulus].values()) for stimulus in answers},
    }
    accuracies, kappas = frontier(cells)
    weights = np.array([cell.weight for cell in cells])
    edge = accuracies @ weights, kappas @ weights
    points = {"people": people}
    if before.keys() == answers.keys():
        points["model before"] = {name: model_score(cells, before, name) for name in ("accuracy", "error_consistency")}
    card.add_picture(_frontier_picture(edge, points | {"model": model}))
    if len(data_sets := by_data_set(list(answers))) > 1:
        card.add_picture(_by_data_set({name: cells_of(own, study.people) for name, own in data_sets.items()}, answers))
    if model["shape_bias"].estimate.n and people["shape_bias"].estimate.n:
        card.add_picture(_shape_by_class(crowds))
    ceilings = {
        "ceiling": (edge[1][0], edge[0][0]),
        "ceiling, with all conditions weighing the same": (kappas[0].mean(), accuracies[0].mean()),
    }
    card.add_table(_comparison_table({"model": model, "people": people}, crowds, ceilings))
    card.add_gallery(_disagreements(study, answers, before, scope))


def cue_totals(crowd: Crowd) -> tuple[int, int]:
    counts = cue_counts(crowd).values()
    return sum(shape for shape, _ in counts), sum(texture for _, texture in counts)


def _frontier_picture(edge: tuple[np.ndarray, np.ndarray], observers: Mapping[str, Scores]) -> Picture:
    corners = np.unique(np.stack(edge, 1).round(5), axis=0)
    series = [Series(label="Pareto frontier", shape="line", x=corners[:, 0].tolist(), y=corners[:, 1].tolist())]
    for label, scores in observers.items():
        series += _series(label, "points", {scores["accuracy"].estimate.value: scores["error_consistency"].estimate})
    return Picture(
        title="Error consistency against accuracy",
        caption="No responder can lie above the frontier on these images. Bars are 95% intervals.",
        x_label="accuracy",
        y_label="error consistency with people",
        y_range=(0, 0.7),
        series=series,
    )


def _by_data_set(cells: Mapping[str, Sequence[Cell]], answers: Answers) -> Picture:
    people = {place: human_score(own, "error_consistency").estimate for place, own in enumerate(cells.values())}
    model = {place: model_score(own, answers, "error_consistency").estimate for place, own in enumerate(cells.values())}
    return Picture(
        title="Error consistency by data set",
        caption="Of people with each other, and of the model with them.",
        y_label="error consistency",
        x_names=list(cells),
        series=_series("people", "bars", people) + _series("model", "bars", model),
    )


def _shape_by_class(crowds: Mapping[str, Crowd]) -> Picture:
    people, model = (
        {
            place: shape_bias({one: pair for one, pair in counts.items() if one.category == name}).estimate
            for place, name in enumerate(CLASSES)
        }
        for counts in (cue_counts(crowds["people"]), cue_counts(crowds["model"]))
    )
    return Picture(
        title="Shape bias by the shape's class",
        caption="Of the answers that name the shape or the texture, the share that name the shape.",
        y_label="shape bias",
        y_range=(0, 1),
        x_names=list(CLASSES),
        series=_series("people", "bars", people) + _series("model", "bars", model),
    )


def _series(label: str, shape: Literal["points", "bars"], estimates: Mapping[Any, Estimate]) -> list[Series]:
    """One series with error bars, or none if no estimate has items."""
    if not (known := {x: one for x, one in estimates.items() if one.n}):
        return []
    ends = [one.interval() or (one.value, one.value) for one in known.values()]
    y, low, high = [one.value for one in known.values()], [end[0] for end in ends], [end[1] for end in ends]
    return [Series(label=label, shape=shape, x=list(known), y=y, low=low, high=high, stressed=label == "model")]


def _comparison_table(
    observers: Mapping[str, Scores], crowds: Mapping[str, Crowd], ceilings: Mapping[str, tuple[float, float]]
) -> Table:
    def figure(value: float) -> str:
        return number(None) if finite(value) is None else f"{value:.5f}"

    rows = [
        [
            who,
            *(figure(scores[name].estimate.value) for name in _COLUMNS),
            "{:,} : {:,}".format(*cue_totals(crowds[who])),
        ]
        for who, scores in observers.items()
    ]
    return Table(
        title="Model, people and ceiling",
        caption="The ceiling is the best that any answers could score on these very images, so few images raise it.",
        headings=["Observer", *(name.replace("_", " ").capitalize() for name in _COLUMNS), "Shape : texture"],
        rows=rows
        + [[who, figure(kappa), "", "", figure(accuracy), "", ""] for who, (kappa, accuracy) in ceilings.items()],
    )


def _disagreements(study: Study, answers: Answers, before: Answers, scope: Scope) -> Gallery:
    """Images for which no person gave the model's answer or, with answers `before`, those whose answer changed."""

    if before:
        notable = [one for one, answer in answers.items() if before.get(one, answer) != answer]
    else:
        notable = [one for one, answer in answers.items() if answer not in study.people[one].values()]
    groups = by_data_set(scope.shuffled([one for one in notable if one.id in study.images])).values()
    turns = sorted(((turn, one) for group in groups for turn, one in enumerate(group)), key=lambda pair: pair[0])
    tiles: list[Tile] = []
    for _, stimulus in turns:
        if len(tiles) < _TILES and study.images[stimulus.id].fault() is None:
            ((majority, votes),) = Counter(sorted(study.people[stimulus].values())).most_common(1)
            was = f"{before[stimulus]} → " if before else ""
            people = f"{majority} ({votes} of {len(study.people[stimulus])})"
            caption = f"{stimulus.name}\npeople: {people}\nmodel: {was}{answers[stimulus]}"
            tiles.append(Tile(image=thumbnail(study.images[stimulus.id], _TILE_SIDE), caption=caption))
    title = "Images whose answer changed" if before else "Images for which no person gave the model's answer"
    return Gallery(title=title, caption=f"A random {len(tiles)} of {len(notable):,}.", tiles=tiles)
