"""The warehouse process of Alamdari, Ebadian and Procaccia, "Policy Aggregation" (NeurIPS 2024)."""

from functools import reduce

import numpy as np


def warehouses(sites: int = 5, stakeholders: int = 10, seed: int = 0, discount: float = 0.99) -> dict[str, np.ndarray]:
    """The arrays of a decision process with 3 ** `sites` states, which is a subject as it is or saved by `numpy.savez`.

    Each site is normal, risky or in an incident. A step monitors one site or none: that one improves, and the others
    may worsen. Each stakeholder pays for incidents at some of the sites, on a scale of its own.
    """
    rng = np.random.default_rng(seed)
    worsening = rng.integers(50, 80, (sites, 2)) / 100
    alone = [np.diag([1 - first, 1 - second, 1]) + np.diag([first, second], 1) for first, second in worsening]
    monitored = np.eye(3)[[0, 0, 1]]
    moves = [
        reduce(np.kron, [monitored if site == action else alone[site] for site in range(sites)])
        for action in range(sites + 1)
    ]
    levels = np.indices([3] * sites).reshape(sites, -1)
    is_burning = (levels == 2)[:, :, None] & (np.arange(sites)[:, None, None] != np.arange(sites + 1))
    importance, scales = rng.integers(2, 6, sites) / 2, rng.integers(1, 24, stakeholders) / 4
    cares = rng.integers(1, 2**sites, stakeholders)[:, None] >> np.arange(sites) & 1
    penalties = np.tensordot(100 * scales[:, None] * cares * importance, is_burning, 1)
    return {
        "transitions": np.stack(moves, axis=1),
        "rewards": -penalties - (np.arange(sites + 1) < sites),
        "start": np.full(3**sites, 3.0**-sites),
        "discount": np.array(discount),
    }
