from pathlib import Path

import numpy as np

from truing.testing import warehouses


def case():
    np.savez("warehouses.npz", **warehouses(sites=2, stakeholders=3))
    return Path("warehouses.npz"), {}
