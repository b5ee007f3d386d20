"""The learner that suits a simulator and the user's options."""

import numpy as np

from truing.core.errors import InputError
from truing.core.extras import require
from truing.fairness.learners.learner import Learner
from truing.fairness.learners.q_learning import QLearner
from truing.fairness.learners.simulators import Simulator
from truing.fairness.settings import LearnerOptions

_DEFAULT_STEPS = {"q-learning": 200_000, "ppo": 50_000, "dqn": 50_000, "sac": 10_000}
_STEPS_PER_SECOND = {"ppo": 2000, "dqn": 1500, "sac": 100}
_MAX_OBSERVATION_SIZE = 4096


def build_learner(simulator: Simulator, learning: LearnerOptions, seed: int) -> Learner:
    if (size := len(simulator.observations.low)) > _MAX_OBSERVATION_SIZE:
        raise InputError(
            f"{simulator.name} has observations of {size:,} numbers, and the learners here take "
            f"up to {_MAX_OBSERVATION_SIZE:,}. For images, give your own optimise and evaluate from Python."
        )
    fits_a_table = simulator.actions.is_discrete and simulator.observations.is_whole.all()
    if learning.learner == "q-learning" and not fits_a_table:
        raise InputError(
            f"q-learning needs discrete observations and actions, which {simulator.name} does not have. "
            "Use --learner stable-baselines3."
        )
    if fits_a_table and learning.learner != "stable-baselines3" and not learning.algorithm:
        q_learner = QLearner(simulator, learning.learning_steps or _DEFAULT_STEPS["q-learning"], seed)
        return Learner("q-learning", q_learner.best, seconds_per_call=0.5)
    return _deep_learner(simulator, learning, seed)


def _deep_learner(simulator: Simulator, learning: LearnerOptions, seed: int) -> Learner:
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
    from truing.fairness.learners.deep import train

    steps = learning.learning_steps or _DEFAULT_STEPS[algorithm]
    return Learner(
        f"{algorithm} of stable-baselines3",
        lambda weights: train(simulator, algorithm, weights, steps, seed),
        seconds_per_call=steps / _STEPS_PER_SECOND[algorithm],
        trains_networks=True,
    )
