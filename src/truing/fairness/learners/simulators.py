"""What a learner needs to know of the world that it takes steps in."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


@dataclass(frozen=True)
class ObservationSpec:
    """The numbers in an observation, in the order of `rules.flat`."""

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
        """The observation, the rewards, whether the episode has ended, and whether it was cut off."""
