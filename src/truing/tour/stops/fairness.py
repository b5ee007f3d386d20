"""The stop on a policy that serves some far better than others."""

from pathlib import Path
from typing import Any

import numpy as np

from truing.testing import warehouses
from truing.tour.stop import Stop, check, repair


def _write_process(path: Path) -> None:
    arrays: dict[str, Any] = warehouses(sites=5, stakeholders=10)
    arrays["rewards"][3] *= 1000
    np.savez(path, **arrays)


STOPS = (
    Stop(
        "quantile-fairness",
        "A policy that leaves someone out",
        "A policy picks which of five warehouses to watch for ten owners. One's losses are in far smaller units.",
        {"warehouses.npz": _write_process},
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
