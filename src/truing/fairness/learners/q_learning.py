"""Tabular Q-learning from replay. It is off-policy, so one exploration run serves all weights on the rewards."""

import math
import random
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from truing.core import progress
from truing.fairness.learners.simulators import Simulator
from truing.fairness.rules import LookupTable, flatten

_CURIOSITY_DISCOUNT = 0.95
_CURIOSITY_LEARNING_RATE = 0.5
_EPSILON = 0.1  # The share of exploration steps that act at random.
_TOLERANCE = 1e-7  # As a share of the range of the rewards.
_MAX_SWEEPS = 100_000
_STEPS_PER_TICK = 1000


@dataclass(frozen=True)
class _ReplayBuffer:
    """The stored steps, averaged for each observation and action that was tried."""

    observations: np.ndarray
    is_tried: np.ndarray
    rewards: np.ndarray
    successors: sparse.csr_array
    """A step that ends the episode has no successor."""


class QLearner:
    def __init__(self, simulator: Simulator, steps: int, seed: int) -> None:
        self._simulator, self._steps, self._seed = simulator, steps, seed
        self._first = int(simulator.actions.low)
        self._actions = int(simulator.actions.high) - self._first + 1

    def best(self, weights: np.ndarray) -> LookupTable:
        """The greedy policy after Q-iteration over all stored steps has converged."""
        replay, discount = self._replay, self._simulator.discount
        reward, is_known = replay.rewards @ weights, replay.is_tried.any(axis=1)
        untried_mask = np.where(replay.is_tried, 0, -np.inf)
        settled = _TOLERANCE * np.ptp(reward[replay.is_tried.ravel()])
        values = np.zeros(len(untried_mask))
        for _ in range(_MAX_SWEEPS):
            q_values = (reward + discount * (replay.successors @ values)).reshape(untried_mask.shape) + untried_mask
            before, values = values, q_values.max(axis=1)
            values[~is_known] = values[is_known].min()  # Seen only as an episode was cut off.
            if np.abs(values - before).max() <= settled:
                break
        return LookupTable(replay.observations[is_known], self._first + q_values[is_known].argmax(axis=1))

    @cached_property
    def _replay(self) -> _ReplayBuffer:
        states: dict[tuple[float, ...], int] = {}
        pairs, successors, rewards = self._explore(states)
        size = len(states) * self._actions
        tries = np.bincount(pairs, minlength=size)
        share, goes_on = 1 / tries[pairs], successors >= 0
        means = sparse.csr_array((share, (pairs, np.arange(len(pairs)))), shape=(size, len(pairs))) @ rewards
        moves = sparse.csr_array((share[goes_on], (pairs[goes_on], successors[goes_on])), shape=(size, len(states)))
        return _ReplayBuffer(np.array(list(states)), tries.reshape(-1, self._actions) > 0, means, moves)

    def _explore(self, states: dict[tuple[float, ...], int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Count-based exploration: follows a second Q-table, rewarded only for seldom tried actions."""
        simulator, rng = self._simulator, random.Random(self._seed)
        curiosity: list[list[float]] = []
        tries: dict[int, int] = {}

        def state_of(observation: Any) -> int:
            state = states.setdefault(tuple(flatten(observation).tolist()), len(states))
            if state == len(curiosity):  # It starts as high as it can be, with a jitter to settle ties.
                curiosity.append([(1 + 0.01 * rng.random()) / (1 - _CURIOSITY_DISCOUNT) for _ in range(self._actions)])
            return state

        steps, state = [], state_of(simulator.reset(self._seed))
        with progress.task("Exploring", self._steps) as advance:
            for step in range(1, self._steps + 1):
                row = curiosity[state]
                action = row.index(max(row)) if rng.random() > _EPSILON else rng.randrange(self._actions)
                observation, reward, terminated, truncated = simulator.step(self._first + action)
                pair, successor = state * self._actions + action, -1 if terminated else state_of(observation)
                tries[pair] = tries.get(pair, 0) + 1
                later = 0.0 if terminated else _CURIOSITY_DISCOUNT * max(curiosity[successor])
                row[action] += _CURIOSITY_LEARNING_RATE * (1 / math.sqrt(tries[pair]) + later - row[action])
                steps.append((pair, successor, reward))
                state = state_of(simulator.reset()) if terminated or truncated else successor
                if step % _STEPS_PER_TICK == 0:
                    advance(_STEPS_PER_TICK)
        pairs, successors, rewards = map(np.array, zip(*steps, strict=True))
        return pairs, successors, rewards
