"""The Pareto frontier: the highest error consistency that any responder could have at each accuracy."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from truing.vision.likeness.benchmark import NO_ANSWER, Stimulus
from truing.vision.likeness.scores import Cell, People, kappa

# What a point of accuracy is worth in kappa: from nothing, at the ceiling, to so much that every answer is right.
_PRICES = np.concatenate([[0], np.geomspace(1e-2, 1e3, 200)])


def best_kappas(cell: Cell) -> np.ndarray:
    """For each number of right answers from none to all, the highest mean kappa with the cell's people."""
    right = _filled(cell)
    size = right.shape[1]
    best = np.empty(size + 1)
    for hits in range(size + 1):
        agreement = (size - right.sum(1) + (2 * right[:, _easiest(right, hits)] - 1).sum(1)) / size
        best[hits] = kappa(np.array(hits / size), right.mean(1), agreement).mean()
    return best


def frontier(cells: Sequence[Cell]) -> tuple[np.ndarray, np.ndarray]:
    """(points, cells) of accuracy and of kappa, from the ceiling to full accuracy. Average over the cells to draw it.

    At each price of accuracy, every cell takes the number of right answers that is worth most.
    """
    accuracies, kappas = [], []
    for cell in cells:
        best = best_kappas(cell)
        shares = np.linspace(0, 1, len(best))
        chosen = (best + _PRICES[:, None] * shares).argmax(1)
        accuracies.append(shares[chosen])
        kappas.append(best[chosen])
    return np.array(accuracies).T, np.array(kappas).T


def ideal_answers(cells: Sequence[Cell], people: People) -> dict[Stimulus, str]:
    """The answers that maximise error consistency. A wrong one is people's commonest wrong answer."""
    answers = {}
    for cell in cells:
        hits = set(_easiest(_filled(cell), int(best_kappas(cell).argmax())).tolist())
        for index, stimulus in enumerate(cell.stimuli):
            wrong = (one for one in people[stimulus].values() if one not in (stimulus.category, NO_ANSWER))
            errors = Counter(sorted(wrong))
            answers[stimulus] = stimulus.category if index in hits or not errors else errors.most_common(1)[0][0]
    return answers


def _filled(cell: Cell) -> np.ndarray:
    """An image that a person did not see counts as right at that person's rate."""
    return np.where(np.isnan(cell.right), np.nanmean(cell.right, 1, keepdims=True), cell.right)


def _easiest(right: np.ndarray, hits: int) -> np.ndarray:
    """The number of right answers fixes each agreement by chance, so the mean kappa is linear in the answers."""
    own, theirs = hits / right.shape[1], right.mean(1)
    room = np.maximum(own * (1 - theirs) + theirs * (1 - own), 1e-12)
    return np.argsort(-((1 / room) @ (2 * right - 1)), kind="stable")[:hits]
