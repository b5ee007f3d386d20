"""A dense graph with planted communities, on which fan-out matters."""

import numpy as np

_SPLIT_ENDS = (0.5, 0.75)


def community_graph(
    nodes: int = 3000, *, degree: int = 30, classes: int = 4, features: int = 16, homophily: float = 0.7, seed: int = 0
) -> dict[str, np.ndarray]:
    """The arrays of a graph, which any command takes as they are or from `numpy.savez`.

    A node's features are standard normal, plus 1 on the coordinate of its class. It samples `degree` neighbours, each
    from its own class with the probability `homophily`, and otherwise from all nodes.
    """
    if not 2 <= classes <= min(features, nodes):
        raise ValueError("give at least two classes, and no more than there are features or nodes")
    rng = np.random.default_rng(seed)
    labels = np.arange(nodes) % classes
    x = rng.standard_normal((nodes, features), dtype=np.float32)
    x[np.arange(nodes), labels] += 1
    targets = np.repeat(np.arange(nodes, dtype=np.int32), degree)
    sources = rng.integers(nodes - nodes % classes, size=len(targets), dtype=np.int32)
    is_alike = rng.random(len(targets), dtype=np.float32) < homophily
    sources += is_alike * (targets % classes - sources % classes)
    training, validation, test = np.split(rng.permutation(nodes), [int(end * nodes) for end in _SPLIT_ENDS])
    edges = np.stack([sources, targets])[:, sources != targets]
    return {"x": x, "y": labels, "edge_index": edges, "train_idx": training, "val_idx": validation, "test_idx": test}
