"""The stop on a policy that serves some far better than others."""

import numpy as np

from truing.testing import warehouses
from truing.tour.stop import Stop, check, repair
from truing.tour.writers import arrays


def _lopsided() -> dict[str, np.ndarray]:
    process = warehouses(sites=5, stakeholders=10)
    process["rewards"][3] *= 1000
    return process


STOPS = (
    Stop(
        "quantile-fairness",
        "A policy that leaves someone out",
        "A policy picks which of five warehouses to watch for ten owners. One's losses are in far smaller units.",
        {"warehouses.npz": arrays(_lopsided)},
        [
            check("Examine the policy with the most total reward.", "quantile-fairness", "warehouses.npz", {}),
            repair(
                "Find the mixture of policies that is best for whoever fares worst, and verify it on fresh samples.",
                "fair-policy",
                "warehouses.npz",
                {},
            ),
        ],
        ("quantile-fairness", "quantile"),
    ),
)
