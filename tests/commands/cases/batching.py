from pathlib import Path

import numpy as np

from truing.testing import community_graph


def case():
    np.savez("graph.npz", **community_graph(200, degree=8))
    return Path("graph.npz"), {"batch_sizes": 32, "fan_outs": 2, "layers": 1, "steps": 4, "seeds": 2}
