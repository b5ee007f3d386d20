"""The Wasserstein structure score, on the rows of the normalised adjacency matrix (Liu et al., Definition 1).

The cost of matching training node i with test node j is |a_i - a_j|^2 + m_i, where m_i is the squared distance of
i's row from what a mini-batch makes of it. Since m_i is the same for every j, the score is a sum of two terms.
"""

import numpy as np
from scipy import optimize, sparse

from truing.data.graphs.graph import Graph
from truing.graphs.grid import GridPoint
from truing.graphs.sampling import sampled_degrees
from truing.graphs.settings import ALL

_MAX_MATCHED_NODES = 1000


def degree_scales(degrees: np.ndarray, fan_out: int) -> np.ndarray:
    """An edge's weight is the product of this at its two ends. Each node counts itself as a neighbour."""
    return 1 / np.sqrt(sampled_degrees(degrees, fan_out) + 1.0)


def normalised_rows(graph: Graph, nodes: np.ndarray) -> sparse.csr_array:
    scales = degree_scales(graph.degrees, ALL)
    itself = sparse.csr_array((np.ones(len(nodes)), (np.arange(len(nodes)), nodes)), shape=(len(nodes), len(scales)))
    return sparse.diags_array(scales[nodes]) @ (_rows(graph, nodes) + itself) @ sparse.diags_array(scales)


def transport_term(graph: Graph, rng: np.random.Generator) -> float:
    """With as many nodes on either side, the best coupling is an assignment."""
    size = min(len(graph.training), len(graph.test), _MAX_MATCHED_NODES)
    chosen = (rng.choice(nodes, size, replace=False) for nodes in (graph.training, graph.test))
    training, test = (normalised_rows(graph, nodes) for nodes in chosen)
    costs = training.power(2).sum(axis=1)[:, None] + test.power(2).sum(axis=1) - 2 * (training @ test.T).toarray()
    return max(0.0, float(costs[optimize.linear_sum_assignment(costs)].mean()))


def sampling_term(graph: Graph, setting: GridPoint) -> float:
    """The expected m_i over all draws, averaged over training nodes. A node outside the batch has a row of zeros."""
    nodes, rows = graph.training, _rows(graph, graph.training)
    full, sampled = degree_scales(graph.degrees, ALL), degree_scales(graph.degrees, setting.fan_out)
    chance = sampled_degrees(graph.degrees[nodes], setting.fan_out) / np.maximum(graph.degrees[nodes], 1)

    def product(one: np.ndarray, other: np.ndarray, share: np.ndarray | float) -> np.ndarray:
        """The inner product of a node's rows under two scales, where only a `share` of its neighbours is there."""
        both = one * other
        return both[nodes] * (both[nodes] + share * (rows @ both))

    left_out = product(full, full, 1.0)
    in_batch = left_out - 2 * product(full, sampled, chance) + product(sampled, sampled, chance)
    share = 1.0 if setting.batch_size == ALL else setting.batch_size / len(nodes)
    return float(np.mean(share * in_batch + (1 - share) * left_out))


def _rows(graph: Graph, nodes: np.ndarray) -> sparse.csr_array:
    size = len(graph.labels)
    return sparse.csr_array((np.ones(len(graph.sources), bool), graph.sources, graph.starts), shape=(size, size))[nodes]
