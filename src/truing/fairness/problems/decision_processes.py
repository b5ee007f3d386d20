"""A Markov decision process given by its tables, with exact returns and exact optima."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from truing.core.errors import InputError, Problems
from truing.core.files import user_path
from truing.core.wording import count, listed
from truing.data.arrays import read_arrays
from truing.fairness import archives, recognition
from truing.fairness.learners.learner import Learner
from truing.fairness.learners.selection import build_learner
from truing.fairness.learners.simulators import ActionSpec, ObservationSpec
from truing.fairness.problems.problem import Problem, reward_resolution, stakeholder_names
from truing.fairness.problems.validation import as_distributions, as_numbers, first_position, how_many
from truing.fairness.rules import ActionProbabilities, ActionTable, Rule
from truing.fairness.settings import LearnerOptions, ProcessKind

_ARRAYS = ("transitions", "rewards", "start", "discount")
_LAYOUT = "transitions (states x actions x states), rewards (stakeholders x states x actions), start and discount"
MAX_SPARSE_DENSITY = (
    0.03  # With a smaller share of entries that are not 0, the transitions are solved as a sparse matrix.
)
_TIE = 1e-11  # Values within this share of one another differ by rounding alone.


def open_process(settings: ProcessKind, target: Any) -> "DecisionProcess":
    if isinstance(target, str | os.PathLike):
        path = user_path(target)
        origin = {"target": str(path.resolve()), "options": {"stakeholders": settings.stakeholders}}
        return DecisionProcess(str(path), read_arrays(path), settings.stakeholders, origin)
    return DecisionProcess("the arrays given", target, settings.stakeholders)


class DecisionProcess(Problem):
    kind = recognition.PROCESS

    def __init__(
        self, name: str, arrays: Mapping[str, Any], names: tuple[str, ...] = (), origin: dict[str, Any] | None = None
    ) -> None:
        self.transitions, self.rewards, self.start, self.discount = _validate(name, arrays)
        stored = np.atleast_1d(arrays.get("stakeholders", ())).tolist()
        names = names or tuple(one.decode(errors="replace") if isinstance(one, bytes) else str(one) for one in stored)
        super().__init__(name, stakeholder_names(names, len(self.rewards), name), origin)
        self.states, self.actions = self.rewards.shape[1:]
        # The work is done on shortfalls from the best reward, so that no rounding or tie depends on anyone's scale.
        self._top = self.rewards.max(axis=(1, 2))
        self._resolution = np.array([reward_resolution(one.max() - one, abs(one.max())) for one in self.rewards])
        self._unit = (self.rewards - self._top[:, None, None]) / self._resolution[:, None, None]
        self.resolutions = self._resolution / (1 - self.discount)
        rows = self.transitions.reshape(-1, self.states)
        self._rows = sparse.csr_array(rows) if np.count_nonzero(rows) < MAX_SPARSE_DENSITY * rows.size else rows
        self._last = np.zeros(self.states, dtype=int)

    def returns(self, rule: ActionTable | ActionProbabilities, episodes: int | None, seed: int) -> np.ndarray:
        probabilities = (
            rule.probabilities if isinstance(rule, ActionProbabilities) else np.eye(self.actions)[rule.actions]
        )
        states, actions = np.nonzero(probabilities)
        choices = (probabilities[states, actions], (states, states * self.actions + actions))
        moves = sparse.csr_array(choices, shape=(self.states, self.states * self.actions)) @ self._rows
        visits = self._discounted(moves.T, self.start)
        unit = np.tensordot(self._unit, visits[:, None] * probabilities)
        return (self._top / (1 - self.discount) + self._resolution * unit)[None]

    def as_rule(self, policy: Any, place: str) -> ActionTable | ActionProbabilities:
        if callable(policy):
            first, again = ([np.asarray(policy(state)).tolist() for state in range(self.states)] for _ in range(2))
            if first != again:
                raise InputError(f"{place} draws its actions at random. Have it return their probabilities instead.")
            policy = first
        table = as_numbers(policy, place)
        if table.shape == (self.states, self.actions):
            return ActionProbabilities(as_distributions(table, place))
        if table.shape not in ((self.states,), (self.states, 1)):
            raise InputError(
                f"{place} has the shape {table.shape}. Give an action for each state, {(self.states,)}, "
                f"or a probability for each state and action, {(self.states, self.actions)}."
            )
        if (faults := ~np.isin(table, np.arange(self.actions))).any():
            raise InputError(
                f"{place}{first_position(faults)} is {table[faults][0]:g}{how_many(faults)}. "
                f"An action is a whole number from 0 to {self.actions - 1}."
            )
        return ActionTable(table.ravel().astype(int))

    def accepts(self, rule: Rule) -> bool:
        if not isinstance(rule, ActionTable) or np.shape(rule.actions) != (self.states,):
            return False
        return bool(np.isin(rule.actions, np.arange(self.actions)).all())

    def random_policy(self, seed: int) -> ActionProbabilities:
        return ActionProbabilities(np.full((self.states, self.actions), 1 / self.actions))

    def fingerprint(self) -> str:
        return self._fingerprint

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"states": self.states, "actions": self.actions, "discount": self.discount}

    @cached_property
    def _fingerprint(self) -> str:
        return archives.digest([self.transitions, self.rewards, self.start, self.discount, self.stakeholders])

    def _make_learner(self, learning: LearnerOptions, seed: int) -> Learner:
        self._refuse(learning, ["episodes"], "with transitions given, returns are exact")
        if learning.learner in ("auto", "policy-iteration"):
            self._refuse(learning, ["learning_steps", "algorithm"], "policy iteration solves the tables exactly")
            return Learner(
                "policy-iteration", self._optimum, seconds_per_call=0.002 + 2e-10 * self.states**3, is_exact=True
            )
        learner = build_learner(_Simulator(self), learning, seed)

        def tabulated(weights: np.ndarray) -> Rule:
            rule = learner.maximise(weights)
            return ActionTable(np.array([rule.act(state) for state in range(self.states)]))

        return replace(learner, maximise=tabulated)

    def _optimum(self, weights: np.ndarray) -> Rule:
        """Among the best policies, the one that is best for everyone together, so that no one is harmed for nothing."""
        shares = weights * self._resolution
        reward = np.tensordot(shares / (np.abs(shares).sum() or 1), self._unit, 1)
        is_best = self._best_actions(reward, np.ones(reward.shape, dtype=bool))
        if is_best.sum() > self.states:
            is_best = self._best_actions(self._unit.mean(axis=0), is_best)
        return ActionTable(is_best.argmax(axis=1))

    def _best_actions(self, reward: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """Policy iteration. It starts from its last answer, since a search asks for like weights in turn."""
        states, tried = np.arange(self.states), set()
        actions = np.where(allowed[states, self._last], self._last, allowed.argmax(axis=1))
        while True:
            values = self._discounted(self._rows[states * self.actions + actions], reward[states, actions])
            q_values = np.where(allowed, reward + self.discount * (self._rows @ values).reshape(reward.shape), -np.inf)
            best = q_values.max(axis=1, keepdims=True)
            is_best = q_values >= best - _TIE * (1 + np.abs(best))
            if is_best[states, actions].all() or actions.tobytes() in tried:  # Only rounding can lead in a circle.
                self._last = actions
                return is_best
            tried.add(actions.tobytes())
            actions = np.where(is_best[states, actions], actions, q_values.argmax(axis=1))

    def _discounted(self, moves: Any, values: np.ndarray) -> np.ndarray:
        if sparse.issparse(moves):
            return splu(sparse.csc_array(sparse.eye_array(self.states) - self.discount * moves)).solve(values)
        system = -self.discount * moves
        system[np.diag_indices(self.states)] += 1
        return np.linalg.solve(system, values)


class _Simulator:
    """The MDP as an environment: one step at a time, without its tables."""

    def __init__(self, process: DecisionProcess) -> None:
        self._process, self.name, self.discount = process, process.name, process.discount
        self.observations = ObservationSpec(
            np.zeros(1), np.array([process.states - 1.0]), np.ones(1, bool), np.ones(1, bool)
        )
        self.actions = ActionSpec(np.array(0), np.array(process.actions - 1), is_discrete=True)
        # By then the discount has taken 95% of a reward's worth.
        self._horizon = math.ceil(3 / (1 - process.discount)) if process.discount else 1
        self._rng, self._state, self._steps = np.random.default_rng(0), 0, 0

    def reset(self, seed: int | None = None) -> int:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._state, self._steps = self._sample_state(self._process.start), 0
        return self._state

    def step(self, action: int) -> tuple[int, np.ndarray, bool, bool]:
        reward = self._process.rewards[:, self._state, action]
        self._state, self._steps = self._sample_state(self._process.transitions[self._state, action]), self._steps + 1
        return self._state, reward, False, self._steps >= self._horizon

    def _sample_state(self, probabilities: np.ndarray) -> int:
        ends = probabilities.cumsum()
        return int(ends.searchsorted(self._rng.random() * ends[-1], "right"))


def _validate(name: str, arrays: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    if not {"transitions", "rewards"} & set(arrays):
        raise InputError(
            f"{name} holds {listed(sorted(arrays))}. A decision process needs {_LAYOUT}. "
            "A graph needs x, edge_index and y."
        )
    if missing := [key for key in _ARRAYS if key not in arrays]:
        raise InputError(f"{name} has no {listed(missing, ' or ')}. A decision process needs {_LAYOUT}.")
    with Problems() as problems:
        numbers: list[Any] = [problems.attempt(as_numbers, arrays[key], f"{name}: {key}") for key in _ARRAYS]
    transitions, rewards, start, discount = numbers
    shape = transitions.shape
    if len(shape) != 3 or shape[0] != shape[2] or not transitions.size:
        swap = " If actions come first, use transpose(1, 0, 2)." * (len(shape) == 3 and shape[1] == shape[2])
        raise InputError(f"{name}: transitions has the shape {shape}, and must be states x actions x states.{swap}")
    sizes = f"{count(shape[0], 'state')} and {count(shape[1], 'action')}"
    with Problems() as problems:
        problems.attempt(as_distributions, transitions, f"{name}: transitions")
        if rewards.shape[1:] != shape[:2]:
            swap = " If stakeholders come last, use transpose(2, 0, 1)." * (rewards.shape[:-1] == shape[:2])
            problems.add(
                f"{name}: rewards has the shape {rewards.shape}. For {sizes}, "
                f"it must be (stakeholders, {shape[0]}, {shape[1]}).{swap}"
            )
        if start.shape == shape[:1]:
            problems.attempt(as_distributions, start, f"{name}: start")
        elif start.ndim == 0 and start in np.arange(shape[0]):
            start = (np.arange(shape[0]) == start).astype(float)
        else:
            found = f"has the shape {start.shape}" if start.ndim else f"is {start:g}"
            problems.add(f"{name}: start {found}. Give a probability for each state, {shape[:1]}, or one state.")
        if discount.size != 1 or not 0 <= discount.item() < 1:
            found = f"is {discount.item():g}" if discount.size == 1 else f"has the shape {discount.shape}"
            problems.add(f"{name}: discount {found}. Give one number from 0 to below 1, such as 0.99.")
    return transitions, rewards, start, float(discount.item())
