"""The paper's black-box optimiser: from weights on the rewards to the best policy for them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from truing.core.subjects import Work
from truing.fairness.rules import Rule


@dataclass(eq=False)
class Learner:
    name: str
    maximise: Callable[[np.ndarray], Rule]
    seconds_per_call: float
    """A rough figure, for the estimate that is printed before a run."""
    is_exact: bool = False
    """Whether its answers are true optima. Only then is it also asked for each stakeholder's worst policy."""
    trains_networks: bool = False
    _optima: dict[bytes, Rule] = field(default_factory=dict, init=False)

    def __call__(self, weights: np.ndarray) -> Rule:
        """Each stakeholder's own optimum is kept, since the check and the repair must speak of the same hull."""
        if np.count_nonzero(weights) > 1:
            return self.maximise(weights)
        key = (weights + 0.0).tobytes()  # Adding zero turns -0.0 into 0.0.
        if key not in self._optima:
            self._optima[key] = self.maximise(weights)
        return self._optima[key]

    @property
    def default_max_calls(self) -> int:
        """The most calls of a search, beyond one for each stakeholder, unless the user says otherwise."""
        return 5000 if self.is_exact else 12 if self.trains_networks else 300

    def seconds(self, work: Work) -> float:
        return work.replies * self.seconds_per_call
