"""The environment interface that a learner trains in."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


@dataclass(frozen=True)
class ObservationSpec:
    """Bounds and types of an observation's components, in the order of `rules.flatten`."""

    low: np.ndarray
    high: np.ndarray
    is_whole: np.ndarray
    is_category: np.ndarray


@dataclass(frozen=True)
class ActionSpec:
    low: np.ndarray
    high: np.ndarray
    is_discrete: bool


class Simulator(Protocol):
    name: str
    discount: float
    observations: ObservationSpec
    actions: ActionSpec

    def reset(self, seed: int | None = None) -> Any: ...

    def step(self, action: Any) -> tuple[Any, np.ndarray, bool, bool]:
        """The observation, the reward vector, `terminated` and `truncated`."""
