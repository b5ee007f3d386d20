"""One run: a network trained under one setting and one seed, with its curve, its times and its peak memory."""

import base64
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice, repeat

import numpy as np
import torch
from torch import nn

from truing.core.errors import InputError
from truing.core.evidence import Row
from truing.core.fingerprints import derive_seed
from truing.data.graphs.graph import SPLITS, Graph
from truing.graphs.grid import FULL_GRAPH, GridPoint
from truing.graphs.memory import defer_full_gc, peak_bytes, usable_bytes
from truing.graphs.networks import Network, PygNetwork
from truing.graphs.results import EVALUATION_SPACING, node_weights
from truing.graphs.sampling import Batch, Sampler, whole_graph
from truing.graphs.settings import ALL, Batching
from truing.training.loop import Diverged, Procedure, Update, train_steps
from truing.training.settings import TrainingConfig

_PATIENCE = 30  # Steps without a gain.
_MIN_GAIN_IN_ACCURACY = 0.002
_MIN_FALL_IN_LOSS = 0.01  # As a share of the first loss, since one that nears zero keeps halving.
_IMBALANCED = 0.8  # The commonest class's share, from which naming it for every node is hard to beat.
_PROBED_BATCHES = 8
_NO_CLIPPING = 1e30


@dataclass(frozen=True)
class Inputs:
    """A batch as the network takes it."""

    features: torch.Tensor
    edges: torch.Tensor
    seeds: torch.Tensor
    labels: torch.Tensor


class Trainer:
    def __init__(
        self, settings: Batching, network: Network, graph: Graph, device: torch.device, eval_nodes: list[np.ndarray]
    ) -> None:
        """`eval_nodes` holds the nodes of each split to evaluate on."""
        self.settings = settings
        self.network = network
        self.graph = graph
        self.device = device
        shares = np.bincount(graph.labels[graph.training], minlength=graph.classes) / len(graph.training)
        self.is_balanced = bool(shares.max() >= _IMBALANCED) if settings.balanced is None else settings.balanced
        self._priors = torch.from_numpy(np.where(shares > 0, shares, np.inf))
        # In the order of their classes, so that the classes' sizes tell each node's weight.
        by_class = [nodes[np.argsort(graph.labels[nodes], kind="stable")] for nodes in eval_nodes]
        self.eval_nodes = by_class if self.is_balanced else eval_nodes
        self.hops = network.hops(graph)
        self.sampler = Sampler(graph)
        self._peaks: dict[tuple[int, ...], int | None] = {}

    def module(self, seed: int) -> nn.Module:
        """Every setting starts a seed from the same weights, which are drawn on the CPU for any device."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return self.network.build(self.graph).to(self.device)

    def batches(self, setting: GridPoint, seed: int) -> Iterator[Batch]:
        if setting == FULL_GRAPH:
            return repeat(whole_graph(self.graph, self.graph.training))
        rng = np.random.default_rng(derive_seed(seed, setting.id))
        return self.sampler.epochs(setting.batch_size, setting.fan_out, self.hops, rng)

    def inputs(self, batch: Batch) -> Inputs:
        graph = self.graph
        return Inputs(
            torch.from_numpy(graph.features.take(batch.nodes, axis=0)).to(self.device),
            self.network.edges(graph, batch).to(self.device),
            torch.from_numpy(batch.seeds).to(self.device),
            torch.from_numpy(graph.labels[batch.nodes[batch.seeds]]).to(self.device),
        )

    def outputs(self, module: nn.Module, inputs: Inputs) -> torch.Tensor:
        outputs, nodes = self.network.call(module, inputs.features, inputs.edges), len(inputs.features)
        shape = tuple(outputs.shape) if isinstance(outputs, torch.Tensor) else ()
        if len(shape) != 2 or shape[0] != nodes or shape[1] < self.graph.classes:
            raise InputError(
                f"--module gave {f'the shape {shape}' if shape else f'a {type(outputs).__name__}'} for {nodes:,} "
                f"nodes. It must give a row for each node, with a score for each of the {self.graph.classes} classes."
            )
        return outputs[inputs.seeds]

    def loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self.settings.loss == "cross-entropy":
            return nn.functional.cross_entropy(outputs, labels)
        if self.hops == 1 and isinstance(self.network, PygNetwork):  # The network of the paper's Theorem 1.
            outputs = outputs.relu()
        return nn.functional.mse_loss(outputs, nn.functional.one_hot(labels, outputs.shape[1]).to(outputs.dtype))

    def largest_batch(self, setting: GridPoint, seed: int) -> Batch:
        return max(islice(self.batches(setting, seed), _PROBED_BATCHES), key=lambda batch: batch.size)

    def peak(self, batch: Batch, limit: int) -> int | None:
        """The bytes that training on this batch takes, or None if over `limit`. The second step has Adam's moments."""

        def updates(model: nn.Module, step: int) -> list[Update]:
            return [self.update(model, self.inputs(batch), pace=0.0)] if step < 2 else []

        shape = (len(batch.nodes), len(batch.sources), len(batch.seeds), limit)
        if shape not in self._peaks:
            steps = partial(self.optimise, self.module(0), Procedure(updates), seed=0, steps=3, label="memory")
            self._peaks[shape] = peak_bytes(steps, self.device, limit)
        return self._peaks[shape]

    def update(self, module: nn.Module, inputs: Inputs, pace: float = 1.0) -> Update:
        return Update(lambda: self.loss(self.outputs(module, inputs), inputs.labels), lr_scale=pace)

    def optimise(self, module: nn.Module, procedure: Procedure, seed: int, steps: int, label: str) -> None:
        training = TrainingConfig(
            steps=steps,
            learning_rate=self.settings.rate,
            optimizer="adamw" if self.settings.optimizer == "adam" else "sgd",
            momentum=0.0,
            max_grad_norm=_NO_CLIPPING,
            seed=seed,
        )
        with defer_full_gc():
            train_steps(module, procedure, training, label=label)

    def run(self, setting: GridPoint, seed: int, limit: int) -> Row:
        run = _Run(self, setting, seed)
        try:
            # The last call takes no step. It evaluates the weights that the step before it left.
            self.optimise(self.module(seed), Procedure(run.updates), seed, self.settings.steps + 1, setting.name)
        except Diverged:
            return {"diverged": True}
        return {"curve": run.curve, "best": run.best, "peak": self.peak(run.largest_batch, limit)}

    def evaluate(self, module: nn.Module) -> dict[str, tuple[float, np.ndarray]]:
        """Each split's loss, and which of its nodes are classified correctly, with all neighbours."""
        module.eval()
        with torch.no_grad():
            outputs = torch.cat([self.outputs(module, part).cpu() for part in self._evaluation_inputs()])
        module.train()
        results = {}
        for split, nodes, part in zip(
            SPLITS, self.eval_nodes, outputs.split(list(map(len, self.eval_nodes))), strict=True
        ):
            labels = torch.from_numpy(self.graph.labels[nodes])
            results[split] = float(self.loss(part, labels)), (self._predict(part) == labels).numpy()
        if not outputs.isfinite().all() or not np.isfinite([loss for loss, _ in results.values()]).all():
            raise Diverged
        return results

    def accuracy(self, correct: np.ndarray) -> float:
        """On the validation nodes."""
        sizes = np.unique(self.graph.labels[self.eval_nodes[1]], return_counts=True)[1]
        return float(np.average(correct, weights=node_weights(sizes) if self.is_balanced else None))

    def _predict(self, outputs: torch.Tensor) -> torch.Tensor:
        """Dividing by the classes' priors is the rule with the best balanced accuracy. Training stays as it is."""
        if not self.is_balanced:
            return outputs.argmax(1)
        chances = outputs.softmax(1) if self.settings.loss == "cross-entropy" else outputs
        return (chances[:, : len(self._priors)] / self._priors).argmax(1)

    def _evaluation_inputs(self) -> Iterator[Inputs]:
        """Made anew each time, so that they take none of the device's memory during a step."""
        if self._is_evaluated_whole:
            yield self.inputs(whole_graph(self.graph, np.concatenate(self.eval_nodes)))
        else:
            yield from map(self.inputs, self._neighbourhoods(self._evaluation_parts))

    def _neighbourhoods(self, parts: int) -> Iterator[Batch]:
        for nodes in np.array_split(np.concatenate(self.eval_nodes), parts):
            yield self.sampler.sample(nodes, ALL, self.hops, np.random.default_rng(0))

    def can_evaluate(self, batch: Batch) -> bool:
        module = self.module(0).eval()
        with torch.no_grad():
            peak = peak_bytes(lambda: self.outputs(module, self.inputs(batch)), self.device, usable_bytes(self.device))
        return peak is not None

    @cached_property
    def _is_evaluated_whole(self) -> bool:
        """Only the whole graph is sure to be exact for the user's module. For PyG's, it is used if hardly larger."""
        whole = whole_graph(self.graph, np.concatenate(self.eval_nodes))
        if isinstance(self.network, PygNetwork) and 2 * next(self._neighbourhoods(1)).size < whole.size:
            return False
        return self.can_evaluate(whole)

    @cached_property
    def _evaluation_parts(self) -> int:
        """The fewest parts that fit, of 1, 4, 16 and so on, up to one for each node."""
        nodes = sum(map(len, self.eval_nodes))
        for parts in chain((4**power for power in range((nodes.bit_length() + 1) // 2)), [nodes]):
            if self.can_evaluate(max(self._neighbourhoods(parts), key=lambda batch: batch.size)):
                return parts
        raise InputError(
            f"{self.graph.name}: one node with all its neighbours to {self.hops} hops does not fit this machine's "
            "memory, and evaluation needs that. Lower --layers."
        )


class _Run:
    """The state of one training run. Its timers count sampling and the step, and not evaluation."""

    def __init__(self, trainer: Trainer, setting: GridPoint, seed: int) -> None:
        self._trainer = trainer
        self._batches = trainer.batches(setting, seed)
        # Full-graph training moves the graph to the device once.
        self._fixed = trainer.inputs(next(self._batches)) if setting == FULL_GRAPH else None
        self._totals: Counter[str] = Counter()
        self.curve: list[Row] = []
        self.best: Row = {}
        self._next_evaluation = 1
        self._last_gain = 0
        self._to_beat = {"accuracy": -np.inf, "loss": np.inf}
        self.largest_batch: Batch

    def updates(self, module: nn.Module, step: int) -> Iterator[Update]:
        settings = self._trainer.settings
        if step in (self._next_evaluation, settings.steps):
            self._evaluate(module, step)
            if step == settings.steps or (settings.early_stopping and self._has_plateaued(step)):
                return
        start, cpu_start = time.perf_counter(), time.process_time()
        batch = next(self._batches)
        sampled = time.perf_counter()
        yield self._trainer.update(module, self._fixed or self._trainer.inputs(batch))
        if self._trainer.device.type == "cuda":
            torch.cuda.synchronize(self._trainer.device)
        self._totals.update(
            {
                "seconds": time.perf_counter() - start,
                "cpu_seconds": time.process_time() - cpu_start,
                "sampling_seconds": sampled - start,
                "trained_nodes": len(batch.seeds),
                "nodes": len(batch.nodes),
                "edges": len(batch.sources),
            }
        )
        if step == 0 or batch.size > self.largest_batch.size:
            self.largest_batch = batch

    def _evaluate(self, module: nn.Module, step: int) -> None:
        results = self._trainer.evaluate(module)
        (training_loss, _), (validation_loss, correct) = results["training"], results["validation"]
        accuracy, gap = self._trainer.accuracy(correct), results["test"][0] - training_loss
        self.curve.append({"step": step, "loss": training_loss, "accuracy": accuracy, "gap": gap, **self._totals})
        if accuracy > self.best.get("accuracy", -1):
            self.best = {"step": step, "accuracy": accuracy, "gap": gap} | {
                split: base64.b64encode(np.packbits(results[split][1]).tobytes()).decode() for split in SPLITS[1:]
            }
        if accuracy > self._to_beat["accuracy"]:
            self._last_gain, self._to_beat["accuracy"] = step, accuracy + _MIN_GAIN_IN_ACCURACY
        if validation_loss < self._to_beat["loss"]:
            self._last_gain = step
            self._to_beat["loss"] = validation_loss - _MIN_FALL_IN_LOSS * self.curve[0]["loss"]
        self._next_evaluation = max(step + 1, int(step * EVALUATION_SPACING))

    def _has_plateaued(self, step: int) -> bool:
        """No gain in the last third of a run that has seen each training node and met any target loss."""
        target = self._trainer.settings.target_loss
        return (
            step - self._last_gain >= max(_PATIENCE, self._last_gain / 2)
            and self._totals["trained_nodes"] >= len(self._trainer.graph.training)
            and (target is None or min(point["loss"] for point in self.curve) <= target)
        )
