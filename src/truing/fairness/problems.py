"""What the check and the repair need of a subject: policies for given weights, and the returns of a policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truing.core.errors import InputError
from truing.core.subjects import Capability, Work
from truing.core.wording import count, flag, some
from truing.fairness.rules import Rule
from truing.fairness.settings import Learning

MOST_STAKEHOLDERS = 200


@dataclass(eq=False)
class Optimiser:
    name: str
    maximise: Callable[[np.ndarray], Rule]
    seconds_per_call: float
    is_exact: bool = False
    """Whether its answers are true optima. Only then is it also asked for each stakeholder's worst policy."""
    usual_calls: int = 300
    """The most calls of a search, beyond one for each stakeholder, unless the user says otherwise."""
    _optima: dict[bytes, Rule] = field(default_factory=dict)

    def __call__(self, weights: np.ndarray) -> Rule:
        """Each stakeholder's own optimum is kept, since the check and the repair must speak of the same hull."""
        if np.count_nonzero(weights) > 1:
            return self.maximise(weights)
        if (key := (weights + 0.0).tobytes()) not in self._optima:
            self._optima[key] = self.maximise(weights)
        return self._optima[key]

    def seconds(self, work: Work) -> float:
        return work.replies * self.seconds_per_call


class Problem:
    """A choice of policy, with a reward for each stakeholder."""

    kind: str
    capabilities = frozenset({Capability.REWARDS})
    grains: np.ndarray | None = None
    """A small but real difference in each stakeholder's return, where that is known. Rounding is judged against it."""
    notes: tuple[str, ...] = ()
    """Sentences on how the input was read."""

    def __init__(self, name: str, stakeholders: Sequence[str], origin: dict[str, Any] | None = None) -> None:
        self.name = name
        self.stakeholders = tuple(stakeholders)
        self.origin = origin
        """The target and the options that open it again. None for a live object."""
        self._optimisers: dict[str, Optimiser] = {}

    def optimiser(self, learning: Learning, seed: int) -> Optimiser:
        """Refuses the options that have no part here."""
        made = self._make_optimiser(learning, seed)
        return self._optimisers.setdefault(repr((made.name, learning.learning_steps, seed)), made)

    def returns(self, rule: Rule, episodes: int | None, seed: int) -> np.ndarray:
        """Episodes x stakeholders. Exact returns are one row."""
        raise NotImplementedError

    def adopt(self, policy: Any, place: str) -> Rule:
        """The user's own policy as a rule, if it fits."""
        raise NotImplementedError

    def accepts(self, rule: Rule) -> bool:
        """Whether a member of a saved mixture can act here."""
        raise NotImplementedError

    def chance(self, seed: int) -> Rule | None:
        """The policy that acts at random."""
        return None

    def fingerprint(self) -> str:
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        return {"stakeholders": some(self.stakeholders, 12)}

    def seconds(self, work: Work) -> float:
        return 0.0

    def release(self) -> None:
        """The optima stay: a repair needs them after the check has."""

    def _make_optimiser(self, learning: Learning, seed: int) -> Optimiser:
        raise NotImplementedError

    def _refuse(self, learning: Learning, names: Sequence[str], reason: str) -> None:
        if given := [name for name in names if name in learning.given()]:
            raise InputError(f"{flag(given[0])} has no part here: {reason}. Drop it.")


def named(names: Sequence[str], size: int, subject: str) -> tuple[str, ...]:
    """A name for each of `size` stakeholders: those given, or else numbers."""
    if not 1 <= size <= MOST_STAKEHOLDERS:
        raise InputError(f"{subject} has {count(size, 'stakeholder')}. Give from 1 to {MOST_STAKEHOLDERS}.")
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


def as_numbers(values: Any, place: str) -> np.ndarray:
    """A copy as floats, all of them finite."""
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except ValueError:
        raise InputError(f"{place} has rows of different lengths. Make it rectangular.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{place} must hold real numbers, and holds {values!r:.60}.")
    if (faults := ~np.isfinite(array)).any():
        value = "NaN" if np.isnan(array[faults][0]) else "infinite"
        raise InputError(f"{place}{position(faults)} is {value}{others(faults)}. Give a finite number.")
    return array.astype(float, order="C")


def as_distributions(array: np.ndarray, place: str) -> np.ndarray:
    """Probabilities along the last axis. The rounding of float32 is forgiven, and mended in place."""
    if (faults := array < 0).any():
        raise InputError(
            f"{place}{position(faults)} is {array[faults][0]:g}{others(faults)}. A probability cannot be negative."
        )
    sums = array.sum(axis=-1, keepdims=True)
    if (faults := np.abs(sums[..., 0] - 1) > 1e-5).any():
        raise InputError(
            f"{place}{position(faults)} sums to {sums[..., 0][faults][0]:.6g}{others(faults)}. "
            "Make the probabilities sum to 1."
        )
    array /= sums
    return array


def grain(shortfalls: np.ndarray, size: float) -> float:
    """A low decile of the shortfalls from the best reward. Their range may be that of a penalty such as -1e30."""
    real = shortfalls[shortfalls > 1e-12 * size]
    return float(np.quantile(real, 0.1, method="lower")) if real.size else 1.0


def position(faults: np.ndarray) -> str:
    return f"[{', '.join(map(str, np.unravel_index(faults.argmax(), faults.shape)))}]" if faults.ndim else ""


def others(faults: np.ndarray) -> str:
    return f" (the first of {faults.sum():,} such places)" if faults.sum() > 1 else ""
