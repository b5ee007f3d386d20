"""What the check and the repair need of a subject: policies for given weights, and the returns of a policy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from truing.core.errors import InputError
from truing.core.subjects import Capability, Work
from truing.core.wording import count, flag, some
from truing.fairness.learners.learner import Learner
from truing.fairness.rules import Evaluable, Rule
from truing.fairness.settings import LearnerOptions

MAX_STAKEHOLDERS = 200


class Problem(ABC):
    """A multi-objective decision problem, with a reward for each stakeholder."""

    kind: str
    capabilities = frozenset({Capability.REWARDS})
    resolutions: np.ndarray | None = None
    """A small but real difference in each stakeholder's return, if known. Tolerances for ties scale with it."""
    notes: tuple[str, ...] = ()
    """Sentences on how the input was read."""

    def __init__(self, name: str, stakeholders: Sequence[str], origin: dict[str, Any] | None = None) -> None:
        self.name = name
        self.stakeholders = tuple(stakeholders)
        self.origin = origin
        """The target and the options that open it again. None for a live object."""
        self._learners: dict[tuple[Any, ...], Learner] = {}

    def learner(self, learning: LearnerOptions, seed: int) -> Learner:
        """The same options give the same learner, with all that it has learned."""
        key = (seed, *learning.given().items())
        if key not in self._learners:
            self._learners[key] = self._make_learner(learning, seed)
        return self._learners[key]

    @abstractmethod
    def returns(self, rule: Any, episodes: int | None, seed: int) -> np.ndarray:
        """Episodes x stakeholders, for a rule that this problem made or accepts. Exact returns are one row."""

    @abstractmethod
    def as_rule(self, policy: Any, place: str) -> Evaluable:
        """The user's own policy as a rule, if it fits."""

    @abstractmethod
    def accepts(self, rule: Rule) -> bool:
        """Whether a member of a saved mixture can act here."""

    def random_policy(self, seed: int) -> Evaluable | None:
        """The uniformly random policy, where there is one."""
        return None

    @abstractmethod
    def fingerprint(self) -> str: ...

    def describe(self) -> dict[str, Any]:
        return {"stakeholders": some(self.stakeholders, 12)}

    def seconds(self, work: Work) -> float:
        return 0.0

    def release(self) -> None:  # noqa: B027 - No problem has anything to free.
        """The optima stay: a repair needs them after the check has."""

    @abstractmethod
    def _make_learner(self, learning: LearnerOptions, seed: int) -> Learner:
        """Builds the learner, and refuses the options that do not apply to this problem."""

    def _refuse(self, learning: LearnerOptions, names: Sequence[str], reason: str) -> None:
        if given := [name for name in names if name in learning.given()]:
            raise InputError(f"{flag(given[0])} has no part here: {reason}. Drop it.")


def stakeholder_names(names: Sequence[str], size: int, subject: str) -> tuple[str, ...]:
    """A name for each of `size` stakeholders: those given, or else numbers."""
    if not 1 <= size <= MAX_STAKEHOLDERS:
        raise InputError(f"{subject} has {count(size, 'stakeholder')}. Give from 1 to {MAX_STAKEHOLDERS}.")
    if not names:
        return tuple(f"stakeholder {index}" for index in range(size))
    if len(names) != size:
        raise InputError(
            f"{subject} has {count(size, 'reward')}, and {count(len(names), 'name')} for its stakeholders. "
            "Give one name for each, in the same order."
        )
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{subject} has two stakeholders called {twice[0]!r}. Give each a name of its own.")
    return tuple(names)


def reward_resolution(shortfalls: np.ndarray, size: float) -> float:
    """A low decile of the shortfalls from the best reward. Their range may be that of a penalty such as -1e30."""
    real = shortfalls[shortfalls > 1e-12 * size]
    return float(np.quantile(real, 0.1, method="lower")) if real.size else 1.0
