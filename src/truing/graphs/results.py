"""The stored runs, gathered by setting."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from truing.core.evidence import Evidence, Row
from truing.graphs.grid import FULL_GRAPH, GridPoint
from truing.graphs.settings import ALL

EVALUATION_SPACING = 1.15
"""The most that the steps grow from one evaluation to the next, once that is a whole step."""
STEP_OVERHEAD = 1_000_000
"""The fixed cost of a step, in units of work. Without it, the smallest batch would always win."""


@dataclass(frozen=True)
class Targets:
    accuracy: float
    loss: float


@dataclass(frozen=True)
class PointResult:
    setting: GridPoint
    metadata: Row
    """Of the graph and the network."""
    probe: Row
    tried: list[Row]

    @cached_property
    def runs(self) -> list[Row]:
        return [run for run in self.tried if "curve" in run]

    @property
    def has_diverged(self) -> bool:
        return len(self.runs) < len(self.tried)

    @property
    def peak(self) -> int | None:
        """In bytes. None if it is over the limit."""
        peaks = [row["peak"] for row in (self.probe, *self.runs)]
        return None if None in peaks else max(peaks)

    @property
    def is_usable(self) -> bool:
        return bool(self.runs) and not self.has_diverged and self.peak is not None

    @property
    def batch_size(self) -> int:
        return self.metadata["training"] if self.setting.batch_size == ALL else self.setting.batch_size

    @property
    def fan_out(self) -> int:
        return self.metadata["largest_degree"] if self.setting.fan_out == ALL else self.setting.fan_out

    @property
    def structure_score(self) -> float:
        return self.metadata["transport"] + self.probe["sampling"]

    @property
    def accuracies(self) -> list[float]:
        """The best validation accuracy of each run."""
        return [run["best"]["accuracy"] for run in self.runs]

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.accuracies))

    def gaps(self, loss: float) -> list[float]:
        """Each run's generalisation gap where its training loss first falls to `loss`, between two evaluations."""
        found = []
        for curve in (run["curve"] for run in self.runs):
            at = next(at for at, point in enumerate(curve) if point["loss"] <= loss)
            around = (curve[at], curve[max(0, at - 1)])
            losses, gaps = ([point[key] for point in around] for key in ("loss", "gap"))
            found.append(float(np.interp(loss, losses, gaps)))
        return found

    @property
    def throughputs(self) -> list[float]:
        return [run["curve"][-1]["trained_nodes"] / run["curve"][-1]["seconds"] for run in self.runs]

    def correct(self, split: str) -> np.ndarray:
        """For each run and each node, whether it is classified correctly at the best validation step."""
        packed = [np.frombuffer(base64.b64decode(run["best"][split]), np.uint8) for run in self.runs]
        return np.unpackbits(np.array(packed), axis=1, count=self.metadata["judged"][split]).astype(float)

    def weights(self, split: str) -> np.ndarray:
        """Each node's part in the accuracy."""
        sizes = self.metadata["class_sizes"]
        return node_weights(sizes[split]) if sizes else np.ones(self.metadata["judged"][split])

    def test_accuracies(self) -> list[float]:
        return np.average(self.correct("test"), axis=1, weights=self.weights("test")).tolist()

    def to_accuracy(self, targets: Targets, measure: str = "step") -> list[float]:
        """A measure at the first evaluation that meets the target, for each run that has one."""
        return self._on_reaching(lambda point: point["accuracy"] >= targets.accuracy, measure)

    def to_loss(self, targets: Targets) -> list[float]:
        return self._on_reaching(lambda point: point["loss"] <= targets.loss, "step")

    def work(self, targets: Targets) -> list[float]:
        """The feature values processed until the target is reached: a repeatable proxy for time."""
        spent = (self.to_accuracy(targets, measure) for measure in ("step", "nodes", "edges"))
        width = self.metadata["width"]
        return [steps * STEP_OVERHEAD + (nodes + edges) * width for steps, nodes, edges in zip(*spent, strict=True)]

    def mean_of_all(self, values: Sequence[float]) -> float | None:
        """None unless every run gave a value, since the mean of the lucky ones would flatter the setting."""
        return float(np.mean(values)) if values and len(values) == len(self.runs) else None

    def _on_reaching(self, has_reached: Callable[[Row], bool], measure: str) -> list[float]:
        points = (next(filter(has_reached, run["curve"]), None) for run in self.runs)
        return [point[measure] for point in points if point]


@dataclass(frozen=True)
class Sweep:
    metadata: Row
    outcomes: list[PointResult]

    @classmethod
    def read(cls, evidence: Evidence, seeds: int) -> Self:
        """The runs of the first `seeds` seeds, so that a resumed sweep decides as an unbroken one did."""
        metadata, probes, runs = evidence.rows("graph")["graph"], evidence.rows("settings"), evidence.rows("runs")
        grid = [GridPoint(*sizes) for sizes in metadata["grid"]]
        ids = {setting: [run_id(setting, seed) for seed in range(seeds)] for setting in grid}
        return cls(
            metadata,
            [PointResult(one, metadata, probes[one.id], [runs[id] for id in ids[one] if id in runs]) for one in grid],
        )

    @cached_property
    def usable(self) -> list[PointResult]:
        return [outcome for outcome in self.outcomes if outcome.is_usable]

    @cached_property
    def common_loss(self) -> float:
        """The lowest training loss that every run reaches. A setting that fits further would show a wider gap."""
        return max(min(point["loss"] for point in run["curve"]) for outcome in self.usable for run in outcome.runs)

    @property
    def full_graph(self) -> PointResult:
        return next(outcome for outcome in self.outcomes if outcome.setting == FULL_GRAPH)


def run_id(setting: GridPoint, seed: int) -> str:
    return f"{setting.id}-{seed}"


def node_weights(class_sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """For nodes in the order of their classes: weights that make each class count alike, with a mean of 1."""
    sizes = np.asarray(class_sizes)
    return np.repeat(sizes.mean() / sizes, sizes)
