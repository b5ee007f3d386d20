"""Linear programs over the occupancy measures of a small decision process: a second route to the fair policy."""

from collections.abc import Mapping

import numpy as np
from scipy import optimize, sparse


class Occupancy:
    def __init__(self, process: Mapping[str, np.ndarray]) -> None:
        self._moves, self._start, self._discount = process["transitions"], process["start"], float(process["discount"])
        states, actions = self._moves.shape[:2]
        self._rewards = process["rewards"].reshape(-1, states * actions)
        leaving = sparse.kron(sparse.eye_array(states), np.ones((1, actions)))
        self._flow = leaving - self._discount * sparse.csr_array(self._moves.reshape(-1, states).T)

    def returns(self, policy: np.ndarray) -> np.ndarray:
        moves = (policy[:, None] @ self._moves)[:, 0]
        visits = np.linalg.solve(np.eye(len(policy)) - self._discount * moves.T, self._start)
        return self._rewards @ (visits[:, None] * policy).ravel()

    def random_returns(self, count: int, seed: int) -> np.ndarray:
        """The reference of "Policy Aggregation", as its code samples it: Dirichlet probabilities in each state."""
        rng, (states, actions) = np.random.default_rng(seed), self._moves.shape[:2]
        return np.array([self.returns(rng.dirichlet(np.ones(actions), states)) for _ in range(count)])

    def max_quantile(self, samples: np.ndarray) -> tuple[float, np.ndarray]:
        """The highest quantile of `samples` that all can have, and the policy with the most total return at it."""
        ranked = np.sort(samples, axis=0)
        scale = np.where(ranked[-1] > ranked[0], ranked[-1] - ranked[0], 1)
        rewards = self._rewards / scale[:, None]
        low, high, middle, best = -1, len(ranked), len(ranked) - 1, np.ones(rewards.shape[1])
        while high - low > 1:
            wanted = ranked[middle] / scale
            found = optimize.linprog(-rewards.sum(axis=0), -rewards, -wanted, self._flow, self._start)
            low, high, best = (middle, high, found.x) if found.success else (low, middle, best)
            middle = (low + high) // 2
        visits = best.reshape(self._moves.shape[:2]).clip(min=1e-15)
        return (low + 1) / len(ranked), visits / visits.sum(axis=1, keepdims=True)
