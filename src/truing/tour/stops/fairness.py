"""The stop on an RL policy that is unfair to some stakeholders."""

import numpy as np

from truing.testing import warehouses
from truing.tour.stop import Stop, check, repair
from truing.tour.writers import arrays


def _imbalanced_warehouses() -> dict[str, np.ndarray]:
    process = warehouses(sites=5, stakeholders=10)
    process["rewards"][3] *= 1000
    return process


STOPS = (
    Stop(
        "quantile-fairness",
        "An RL policy that is unfair to some stakeholders",
        "A policy picks which of five warehouses to watch for ten owners. One's losses are in far smaller units.",
        {"warehouses.npz": arrays(_imbalanced_warehouses)},
        [
            check("Check the policy that maximises total reward.", "quantile-fairness", "warehouses.npz", {}),
            repair(
                "Find the policy mixture that is best for the worst-off stakeholder, and verify it on fresh samples.",
                "fair-policy",
                "warehouses.npz",
                {},
            ),
        ],
        ("quantile-fairness", "quantile"),
    ),
)
