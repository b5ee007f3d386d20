"""The user's own `optimise(weights)` and `evaluate(policy)` as a subject."""

import copy
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import numpy as np

from truing.core import progress
from truing.core.errors import InputError
from truing.fairness import storage
from truing.fairness.problems import Optimiser, Problem, as_numbers, named
from truing.fairness.recognition import functions_of
from truing.fairness.rules import Opaque, Rule
from truing.fairness.settings import EPISODES, BlackBoxKind, Learning

_TRIES = 8


def open_black_box(settings: BlackBoxKind, target: Any) -> "BlackBox":
    names = (
        settings.stakeholders or BlackBoxKind.parse({"stakeholders": getattr(target, "stakeholders", ())}).stakeholders
    )
    if not names:
        raise InputError("optimise and evaluate do not say how many weights they take. Add stakeholders=3, or names.")
    return BlackBox(target, names)


class BlackBox(Problem):
    kind = "black box"

    def __init__(self, target: Any, names: tuple[str, ...]) -> None:
        self._optimise, self._evaluate = cast(tuple[Any, Any], functions_of(target))
        self._version = getattr(target, "version", None)
        name = "optimise and evaluate" if isinstance(target, tuple | dict) else type(target).__name__
        is_count = len(names) == 1 and names[0].isdecimal()
        super().__init__(name, named((), int(names[0]), name) if is_count else named(names, len(names), name))
        self._optimiser = Optimiser("your optimise", self._best, 0.0)

    def returns(self, rule: Rule, episodes: int | None, seed: int) -> np.ndarray:
        if episodes is None and self._is_exact:
            return self._evaluated(rule)[:1]
        rows: list[np.ndarray] = []
        with progress.task("Evaluating", wanted := episodes or EPISODES, logged=False) as advance:
            while len(rows) < wanted:
                rows.extend(batch := self._evaluated(rule))
                advance(len(batch))
        return np.array(rows[:wanted])

    def adopt(self, policy: Any, place: str) -> Rule:
        return Opaque(policy)

    def accepts(self, rule: Rule) -> bool:
        return isinstance(rule, Opaque)

    def fingerprint(self) -> str:
        """Functions have no content. Unless their owner gives them a version, they are known by their answers."""
        answers = [tries[0] for tries in self._probes] if self._version is None else str(self._version)
        return storage.digest([self.stakeholders, answers])

    def _make_optimiser(self, learning: Learning, seed: int) -> Optimiser:
        self._refuse(learning, ["optimiser", "algorithm", "learning_steps"], "your own optimise does the work")
        return self._optimiser

    def _best(self, weights: np.ndarray) -> Rule:
        policy = self._optimise(weights.copy())
        if policy is None:
            raise InputError("optimise returned None. Have it return the policy that it found.")
        with suppress(TypeError, RuntimeError):  # The next call may go on training this very object.
            policy = copy.deepcopy(policy)
        return Opaque(policy)

    def _evaluated(self, rule: Rule) -> np.ndarray:
        returns, size = as_numbers(self._evaluate(vars(rule)["policy"]), "evaluate(policy)"), len(self.stakeholders)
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
        return [self._tried(self._optimiser(weights)) for weights in weightings]

    def _tried(self, rule: Rule) -> list[np.ndarray]:
        tries = [self._evaluated(rule)]
        while len(tries) < _TRIES and np.array_equal(tries[0], tries[-1]):
            tries.append(self._evaluated(rule))
        if np.array_equal(tries[0], tries[-1]) and np.ptp(tries[0], axis=0).any():
            raise InputError(
                "evaluate(policy) gives the same episodes each time, so nothing could be verified on fresh ones. "
                "Seed it once, and not at each call."
            )
        return tries

    @cached_property
    def _is_exact(self) -> bool:
        return all(len(one) == 1 and np.array_equal(one, tries[0]) for tries in self._probes for one in tries)
