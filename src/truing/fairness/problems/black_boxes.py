"""The user's own `optimise(weights)` and `evaluate(policy)` as a subject."""

import copy
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import numpy as np

from truing.core import progress
from truing.core.errors import InputError
from truing.fairness import archives, recognition
from truing.fairness.learners.learner import Learner
from truing.fairness.problems.problem import Problem, stakeholder_names
from truing.fairness.problems.validation import as_numbers
from truing.fairness.rules import OpaqueRule, Rule
from truing.fairness.settings import DEFAULT_EPISODES, BlackBoxKind, LearnerOptions

_PROBE_REPEATS = 8  # Returns that are the same this many times count as exact.


class BlackBox(Problem):
    kind = recognition.BLACK_BOX

    def __init__(self, settings: BlackBoxKind, target: Any) -> None:
        if not settings.stakeholders:
            settings = BlackBoxKind.parse({"stakeholders": getattr(target, "stakeholders", ())})
        if not (names := settings.stakeholders):
            raise InputError(
                "optimise and evaluate do not say how many weights they take. Add stakeholders=3, or names."
            )
        self._optimise, self._evaluate = cast(tuple[Any, Any], recognition.functions_of(target))
        self._version = getattr(target, "version", None)
        name = "optimise and evaluate" if isinstance(target, tuple | dict) else type(target).__name__
        size = len(names)
        if size == 1 and names[0].isdecimal():  # As in stakeholders=3.
            size, names = int(names[0]), ()
        super().__init__(name, stakeholder_names(names, size, name))
        self._learner = Learner("your optimise", self._best, seconds_per_call=0.0)

    def returns(self, rule: OpaqueRule, episodes: int | None, seed: int) -> np.ndarray:
        if episodes is None and self._is_exact:
            return self._run_evaluate(rule)[:1]
        rows: list[np.ndarray] = []
        with progress.task("Evaluating", wanted := episodes or DEFAULT_EPISODES, logged=False) as advance:
            while len(rows) < wanted:
                rows.extend(batch := self._run_evaluate(rule))
                advance(len(batch))
        return np.array(rows[:wanted])

    def as_rule(self, policy: Any, place: str) -> Rule:
        return OpaqueRule(policy)

    def accepts(self, rule: Rule) -> bool:
        return isinstance(rule, OpaqueRule)

    def fingerprint(self) -> str:
        """Functions have no content. Unless their owner gives them a version, they are known by their answers."""
        answers = [tries[0] for tries in self._probes] if self._version is None else str(self._version)
        return archives.digest([self.stakeholders, answers])

    def _make_learner(self, learning: LearnerOptions, seed: int) -> Learner:
        self._refuse(learning, ["learner", "algorithm", "learning_steps"], "your own optimise does the work")
        return self._learner

    def _best(self, weights: np.ndarray) -> Rule:
        policy = self._optimise(weights.copy())
        if policy is None:
            raise InputError("optimise returned None. Have it return the policy that it found.")
        with suppress(TypeError, RuntimeError):  # The next call may go on training this very object.
            policy = copy.deepcopy(policy)
        return OpaqueRule(policy)

    def _run_evaluate(self, rule: OpaqueRule) -> np.ndarray:
        returns, size = as_numbers(self._evaluate(rule.policy), "evaluate(policy)"), len(self.stakeholders)
        if returns.ndim not in (1, 2) or returns.shape[-1] != size or not returns.size:
            raise InputError(
                f"evaluate(policy) has the shape {returns.shape}. Return one number for each stakeholder, {(size,)}, "
                f"or a row of them for each episode, (episodes, {size})."
            )
        return np.atleast_2d(returns)

    @cached_property
    def _probes(self) -> list[list[np.ndarray]]:
        """What `evaluate` says of each optimum, several times over, and of the policy for equal weights."""
        size = len(self.stakeholders)
        weightings = progress.track([*np.eye(size), np.full(size, 1 / size)], "Trying optimise and evaluate")
        return [self._probe(cast(OpaqueRule, self._learner(weights))) for weights in weightings]

    def _probe(self, rule: OpaqueRule) -> list[np.ndarray]:
        tries = [self._run_evaluate(rule)]
        while len(tries) < _PROBE_REPEATS and np.array_equal(tries[0], tries[-1]):
            tries.append(self._run_evaluate(rule))
        if np.array_equal(tries[0], tries[-1]) and np.ptp(tries[0], axis=0).any():
            raise InputError(
                "evaluate(policy) gives the same episodes each time, so nothing could be verified on fresh ones. "
                "Seed it once, and not at each call."
            )
        return tries

    @cached_property
    def _is_exact(self) -> bool:
        return all(len(one) == 1 and np.array_equal(one, tries[0]) for tries in self._probes for one in tries)
