"""The grid of batch sizes and fan-outs. The full graph is the corner where both are `ALL`."""

from dataclasses import dataclass
from itertools import product

from truing.data.graphs.graph import Graph
from truing.graphs.settings import ALL, Batching

_FAN_OUTS = (2, 5, 15, ALL)
_MAX_DEFAULT_BATCH = 8192


@dataclass(frozen=True)
class GridPoint:
    batch_size: int
    fan_out: int

    @property
    def id(self) -> str:
        return f"{size_name(self.batch_size)}x{size_name(self.fan_out)}"

    @property
    def name(self) -> str:
        if self == FULL_GRAPH:
            return "the full graph"
        batch = "one batch" if self.batch_size == ALL else f"batch size {self.batch_size}"
        return f"{batch} with {'all neighbours' if self.fan_out == ALL else f'fan-out {self.fan_out}'}"


FULL_GRAPH = GridPoint(ALL, ALL)


def size_name(size: int) -> str:
    return "all" if size == ALL else str(size)


def build_grid(settings: Batching, graph: Graph) -> list[GridPoint]:
    """From the smallest to the full graph. A size that leaves nothing out is `ALL`, so that no setting runs twice."""
    nodes = len(graph.training)
    batch_sizes = [ALL if size >= nodes else size for size in settings.batch_sizes or _default_batch_sizes(nodes)]
    fan_outs = [ALL if size >= graph.largest_degree else size for size in settings.fan_outs or _FAN_OUTS]
    return list(dict.fromkeys([*(GridPoint(*sizes) for sizes in product(batch_sizes, fan_outs)), FULL_GRAPH]))


def _default_batch_sizes(nodes: int) -> list[int]:
    largest = min(_MAX_DEFAULT_BATCH, 2 ** max(0, nodes.bit_length() - 2))
    return [*filter(None, (largest // 16, largest // 4, largest)), ALL]
