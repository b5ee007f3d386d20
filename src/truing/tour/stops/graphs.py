"""The stop on how to train a graph neural network (GNN)."""

from truing.testing import community_graph
from truing.tour.stop import Stop, check
from truing.tour.writers import arrays

STOPS = (
    Stop(
        "batching",
        "Batch size and fan-out for GNN training",
        "Here a node's own features say little, and its neighbours' say much. A fan-out of 1 starves training.",
        {"graph.npz": arrays(lambda: community_graph(600))},
        [
            check(
                "Train at each batch size and fan-out, and choose the cheapest that is accurate.",
                "batching",
                "graph.npz",
                {"batch_sizes": "32,all", "fan_outs": "1,10,all", "steps": 25, "seeds": 2, "tolerance": 0.05},
                expects=["info"],
                saying="NeighborLoader",
            ),
        ],
        ("batching", "test_accuracy"),
        "setting recommended",
        "This check gives advice, and has no repair. Its full report has each setting's accuracy, steps and memory.",
        needs=["torch_geometric"],
    ),
)
