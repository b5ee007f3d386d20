"""The benchmark's metrics: by condition and person, then averaged, with every data set weighing the same."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from truing.core import stats
from truing.core.comparison import paired
from truing.core.evidence import Row
from truing.core.grouping import group_by
from truing.vision.likeness.benchmark import Stimulus

Answers = Mapping[Stimulus, str]
People = Mapping[Stimulus, Mapping[str, str]]
PairMetric = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""From two observers' accuracies, and the share of images on which both are right or both wrong."""


def kappa(first: np.ndarray, second: np.ndarray, agreement: np.ndarray) -> np.ndarray:
    chance = first * second + (1 - first) * (1 - second)
    return np.where(agreement > 1 - 1e-12, 1.0, (agreement - chance) / np.maximum(1 - chance, 1e-12))


PAIR_METRICS: dict[str, PairMetric] = {
    "error_consistency": kappa,
    "observed_consistency": lambda first, second, agreement: agreement,
    "accuracy_difference": lambda first, second, agreement: (first - second) ** 2,
    "accuracy": lambda first, second, agreement: first,
}


@dataclass(frozen=True)
class Cell:
    """One condition of one data set."""

    stimuli: list[Stimulus]
    right: np.ndarray
    """(people, images): 1 or 0, and NaN where a person did not see an image."""
    weight: float


@dataclass(frozen=True)
class Score:
    """`parts` holds a value and a weight for each object, since the images of one object are much alike.

    Their weighted mean is the metric, and they vary as it would with other objects (by the jackknife), so the
    statistics of paired items hold for it.
    """

    estimate: stats.Estimate
    parts: dict[str, tuple[float, float]]


def cells_of(stimuli: Sequence[Stimulus], people: People) -> list[Cell]:
    groups = group_by(sorted(stimuli), lambda stimulus: (stimulus.data_set, stimulus.condition))
    conditions = Counter(data_set for data_set, _ in groups)
    cells = []
    for (data_set, _), group in groups.items():
        names = sorted({name for stimulus in group for name in people[stimulus]})
        right = [
            [people[one][name] == one.category if name in people[one] else np.nan for one in group] for name in names
        ]
        cells.append(Cell(group, np.array(right, dtype=float), 1 / len(conditions) / conditions[data_set]))
    return cells


def all_model_scores(cells: Sequence[Cell], answers: Answers) -> dict[str, Score]:
    bias = shape_bias(cue_counts({one: [answers[one]] for cell in cells for one in cell.stimuli}))
    return {name: model_score(cells, answers, name) for name in PAIR_METRICS} | {"shape_bias": bias}


def all_human_scores(cells: Sequence[Cell], people: People) -> dict[str, Score]:
    bias = shape_bias(cue_counts({one: list(people[one].values()) for cell in cells for one in cell.stimuli}))
    return {name: human_score(cells, name) for name in PAIR_METRICS} | {"shape_bias": bias}


def model_score(cells: Sequence[Cell], answers: Answers, name: str) -> Score:
    estimates = []
    for cell in cells:
        right = np.array([[answers[stimulus] == stimulus.category for stimulus in cell.stimuli]], dtype=float)
        estimates.append(_jackknife(right, right if name == "accuracy" else cell.right, PAIR_METRICS[name]))
    return _average(cells, estimates, name)


def human_score(cells: Sequence[Cell], name: str) -> Score:
    """Over every pair of people. A cell in which no two saw the same image has no part in it."""
    used, estimates = [], []
    for cell in cells:
        people = range(len(cell.right))
        pairs = [(one, one) for one in people] if name == "accuracy" else list(itertools.combinations(people, 2))
        if pairs := [pair for pair in pairs if np.isfinite(cell.right[list(pair)].sum(0)).any()]:
            first, second = (cell.right[list(side)] for side in zip(*pairs, strict=True))
            used.append(cell)
            estimates.append(_jackknife(first, second, PAIR_METRICS[name]))
    return _average(used, estimates, name)


def cue_counts(answers: Mapping[Stimulus, Sequence[str]]) -> dict[Stimulus, tuple[int, int]]:
    """For each image whose cues conflict, how many answers went by shape, and how many by texture."""
    return {
        stimulus: (given.count(stimulus.category), given.count(texture))
        for stimulus, given in answers.items()
        if (texture := stimulus.texture)
    }


def shape_bias(counts: Mapping[Stimulus, tuple[int, int]]) -> Score:
    objects = _by_object(counts)
    estimate = stats.clustered_rate([own[0] for own in objects.values()], [sum(own) for own in objects.values()])
    if not estimate.n:
        return Score(estimate, {})
    scale, bias = len(objects) / estimate.n, estimate.value
    return Score(estimate, {name: (bias + scale * (own[0] - bias * sum(own)), 1.0) for name, own in objects.items()})


def items_of(scores: Mapping[str, Score]) -> dict[str, Row]:
    """Each object's part in each metric, as a scorecard keeps it."""
    rows: dict[str, Row] = defaultdict(lambda: {"values": {}, "weights": {}})
    for metric, score in scores.items():
        for name, (value, weight) in score.parts.items():
            rows[name]["values"][metric], rows[name]["weights"][metric] = value, weight
    return dict(rows)


def change_in(metric: str, before: Mapping[str, Score], after: Mapping[str, Score]) -> stats.Estimate:
    return paired(items_of(before), items_of(after), metric) or stats.NOTHING


def _by_object(pairs: Mapping[Stimulus, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    sums: dict[str, tuple[float, float]] = {}
    for stimulus, (first, second) in pairs.items():
        so_far = sums.get(stimulus.text, (0, 0))
        sums[stimulus.text] = so_far[0] + first, so_far[1] + second
    return sums


def _jackknife(first: np.ndarray, second: np.ndarray, metric: PairMetric) -> tuple[float, np.ndarray]:
    """The mean over pairs of observers, and each image's influence on it."""
    seen = np.isfinite(first + second)
    terms = np.where(seen, np.stack(np.broadcast_arrays(first, second, first == second)), 0)
    sizes, sums = seen.sum(1, keepdims=True), terms.sum(2, keepdims=True)
    whole = metric(*(sums / sizes))
    without = np.where(sizes > seen, metric(*((sums - terms) / np.maximum(sizes - seen, 1))), whole).mean(0)
    return float(whole.mean()), (len(without) - 1) * (without.mean() - without)


def _average(cells: Sequence[Cell], estimates: Sequence[tuple[float, np.ndarray]], name: str) -> Score:
    if not cells:
        return Score(stats.NOTHING, {})
    value = float(np.average([own for own, _ in estimates], weights=[cell.weight for cell in cells]))
    weighted = {
        stimulus: (float(influence) * cell.weight / len(cell.stimuli), cell.weight / len(cell.stimuli))
        for cell, (_, influences) in zip(cells, estimates, strict=True)
        for stimulus, influence in zip(cell.stimuli, influences, strict=True)
    }
    parts = {shown: (value + influence / weight, weight) for shown, (influence, weight) in _by_object(weighted).items()}
    values, weights = np.array(list(parts.values())).T
    lowest = -1.0 if name == "error_consistency" else 0.0
    estimate = stats.mean(values.tolist(), weights.tolist())
    if name == "accuracy" and min(value, 1 - value) < 1e-12:  # Answers that are all alike show no spread.
        estimate = stats.rate([round(value)] * round(weights.sum() ** 2 / (weights @ weights)))
    # The mean of the parts is the value but for rounding, which a test of "no change" must not see.
    estimate = replace(estimate, n=len(parts)).transformed(lambda end: min(max(round(end, 12), lowest), 1.0))
    return Score(estimate, parts)
