"""Optimisers that learn from steps in a simulator, and what they need to know of it."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from truing.core.errors import InputError
from truing.core.extras import require
from truing.fairness.problems import Optimiser
from truing.fairness.q_learning import Experience
from truing.fairness.settings import Learning

_USUAL_STEPS = {"q-learning": 200_000, "ppo": 50_000, "dqn": 50_000, "sac": 10_000}
_STEPS_PER_SECOND = {"ppo": 2000, "dqn": 1500, "sac": 100}
_MOST_PARTS = 4096


@dataclass(frozen=True)
class Parts:
    """The numbers in an observation, in the order of `rules.flat`."""

    low: np.ndarray
    high: np.ndarray
    is_whole: np.ndarray
    is_category: np.ndarray


@dataclass(frozen=True)
class Actions:
    low: np.ndarray
    high: np.ndarray
    is_discrete: bool


class Simulator(Protocol):
    name: str
    discount: float
    parts: Parts
    actions: Actions

    def reset(self, seed: int | None = None) -> Any: ...

    def step(self, action: Any) -> tuple[Any, np.ndarray, bool, bool]:
        """The observation, the rewards, whether the episode has ended, and whether it was cut off."""


def learner(simulator: Simulator, learning: Learning, seed: int) -> Optimiser:
    if len(simulator.parts.low) > _MOST_PARTS:
        raise InputError(
            f"{simulator.name} has observations of {len(simulator.parts.low):,} numbers, and the learners here take "
            f"up to {_MOST_PARTS:,}. For images, give your own optimise and evaluate from Python."
        )
    fits_a_table = simulator.actions.is_discrete and simulator.parts.is_whole.all()
    if learning.optimiser == "q-learning" and not fits_a_table:
        raise InputError(
            f"q-learning needs discrete observations and actions, which {simulator.name} does not have. "
            "Use --optimiser stable-baselines3."
        )
    if fits_a_table and learning.optimiser != "stable-baselines3" and not learning.algorithm:
        experience = Experience(simulator, learning.learning_steps or _USUAL_STEPS["q-learning"], seed)
        return Optimiser("q-learning", experience.best, 0.5)
    algorithm = learning.algorithm or "ppo"
    if algorithm == ("sac" if simulator.actions.is_discrete else "dqn"):
        actions = "discrete" if simulator.actions.is_discrete else "continuous"
        raise InputError(f"{algorithm} cannot learn the {actions} actions of {simulator.name}. Use --algorithm ppo.")
    if not np.isfinite([simulator.actions.low, simulator.actions.high]).all():
        raise InputError(
            f"{simulator.name} has actions without bounds, which stable-baselines3 cannot learn. "
            "From Python, give it a bounded action_space."
        )
    require("stable_baselines3", f"Learning with {algorithm}")
    from truing.fairness.deep import train

    steps = learning.learning_steps or _USUAL_STEPS[algorithm]
    return Optimiser(
        f"{algorithm} of stable-baselines3",
        lambda weights: train(simulator, algorithm, weights, steps, seed),
        steps / _STEPS_PER_SECOND[algorithm],
        usual_calls=12,
    )
