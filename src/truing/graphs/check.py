"""The `batching` check: which settings fit, and in which order they are trained."""

import atexit
from dataclasses import astuple, dataclass
from functools import partial

import numpy as np
import torch

from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row, Trial
from truing.core.fingerprints import derive_seed
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.data.graphs.graph import SPLITS, Graph
from truing.graphs.grid import FULL_GRAPH, GridPoint, build_grid
from truing.graphs.memory import format_bytes, usable_bytes
from truing.graphs.metrics import evaluate_sweep
from truing.graphs.networks import CustomNetwork, Network, PygNetwork, remove_generated_code
from truing.graphs.results import STEP_OVERHEAD, Sweep, run_id
from truing.graphs.sampling import whole_graph
from truing.graphs.selection import select_survivors
from truing.graphs.settings import ALL, Batching
from truing.graphs.structure import sampling_term, transport_term
from truing.graphs.trainer import Trainer
from truing.models.nn.devices import choose_device
from truing.training.loop import Diverged

_QUICK_NODES = 2000
_TYPICAL_STEPS, _TYPICAL_EVALUATIONS = 100, 25
_COMPARED_NODES = 64


@dataclass(frozen=True)
class _Job:
    id: str
    setting: GridPoint = FULL_GRAPH
    seed: int = 0


class BatchingCheckImpl(CheckImpl):
    def __init__(self, settings: Batching, scope: Scope) -> None:
        self._settings = settings
        self._scope = scope
        # PyTorch has no CSR matrices on MPS.
        default = "cuda" if torch.cuda.is_available() else "cpu"
        self._device = choose_device(default if settings.device == "auto" else settings.device)
        if self._device.type == "mps":
            raise InputError("--device mps cannot train a graph network here. Choose cpu.")
        self._limit = min(filter(None, [settings.memory, usable_bytes(self._device)]))
        self._admitted: dict[Graph, Trainer] = {}
        atexit.register(remove_generated_code)  # No sooner, since TorchScript and tracebacks read it.
        self._network: Network
        if settings.module is None:
            self._network = PygNetwork(settings)
        else:
            self._network = own = CustomNetwork(settings)
            scope.read("module", settings.module, lambda _: own.identity())

    def admit(self, graph: Graph) -> dict[str, Work]:
        for note in graph.notes:
            self._scope.note(note)
        eval_nodes = [self._nodes_to_evaluate(graph, split) for split in SPLITS]
        self._admitted[graph] = trainer = Trainer(self._settings, self._network, graph, self._device, eval_nodes)
        if trainer.is_balanced:
            self._scope.note(
                "Every accuracy here is balanced accuracy, the mean recall of the classes. A node is given the class "
                "whose probability is highest relative to its share of the training nodes. Predict in the same way."
            )
        grid = build_grid(self._settings, graph)
        if len(grid) == 1:
            raise InputError(
                f"{graph.name} has {len(graph.training):,} training nodes with at most {graph.largest_degree:,} "
                "neighbours, so each setting is the full graph. Give smaller --batch-sizes or --fan-outs."
            )
        self._refuse_if_nothing_fits(trainer, grid)
        if isinstance(self._network, CustomNetwork):
            self._note_if_inexact(trainer)
        width, seeds = self._width(trainer), self._settings.seeds
        step = sum(STEP_OVERHEAD + next(trainer.batches(setting, 0)).size * width for setting in grid)
        evaluation = len(grid) * (len(graph.labels) + len(graph.sources)) * width
        steps = min(self._settings.steps, _TYPICAL_STEPS) if self._settings.early_stopping else self._settings.steps
        return {"batching": Work(seeds * _TYPICAL_EVALUATIONS * evaluation, trained_tokens=seeds * steps * step)}

    def measure(self, graph: Graph, evidence: Evidence) -> None:
        trainer, grid = self._admitted[graph], build_grid(self._settings, graph)
        evidence.collect("graph", [_Job("graph")], lambda _: [self._metadata(trainer, grid)], batch_size=1)
        probe = partial(self._probe, trainer)
        evidence.collect("settings", grid, partial(map, probe), batch_size=1, label="memory and structure")
        fitting = [one.setting for one in Sweep.read(evidence, seeds=0).outcomes if one.peak is not None]
        self._train(trainer, evidence, fitting, range(1), "first seed")
        kept = [one.setting for one in select_survivors(Sweep.read(evidence, seeds=1), self._settings)]
        self._train(trainer, evidence, kept, range(1, self._settings.seeds), "further seeds")

    def judge(self, trial: Trial, card: Scorecard) -> str:
        return evaluate_sweep(Sweep.read(trial.evidence, self._settings.seeds), self._settings, card)

    def _train(self, trainer: Trainer, evidence: Evidence, grid: list[GridPoint], seeds: range, label: str) -> None:
        # Seed by seed, so that a slow spell of the machine falls on all settings alike.
        jobs = [_Job(run_id(setting, seed), setting, self._seed(seed)) for seed in seeds for setting in grid]

        def train(job: _Job) -> Row:
            return trainer.run(job.setting, job.seed, self._limit)

        evidence.collect("runs", jobs, partial(map, train), batch_size=1, label=label)

    def _seed(self, number: int) -> int:
        return derive_seed(self._scope.seed, "batching", number)

    def _nodes_to_evaluate(self, graph: Graph, split: str) -> np.ndarray:
        scope, nodes = self._scope, getattr(graph, split)
        size = scope.limit or (_QUICK_NODES if scope.quick else len(nodes))
        if size >= len(nodes):
            return nodes
        hint = "as --limit asks" if scope.limit else "--full uses them all"
        scope.note(f"Evaluated on {size:,} of the {len(nodes):,} {split} nodes ({hint}).")
        return np.sort(np.random.default_rng(derive_seed(scope.seed, split)).choice(nodes, size, replace=False))

    def _width(self, trainer: Trainer) -> int:
        return trainer.graph.features.shape[1] + self._settings.hidden * (trainer.hops - 1)

    def _metadata(self, trainer: Trainer, grid: list[GridPoint]) -> Row:
        graph = trainer.graph
        _, validation, _ = trainer.eval_nodes
        sizes = [np.unique(graph.labels[nodes], return_counts=True)[1].tolist() for nodes in trainer.eval_nodes]
        return {
            "grid": [astuple(setting) for setting in grid],
            "training": len(graph.training),
            "judged": dict(zip(SPLITS, map(len, trainer.eval_nodes), strict=True)),
            "largest_degree": graph.largest_degree,
            "class_sizes": dict(zip(SPLITS, sizes, strict=True)) if trainer.is_balanced else None,
            "guessing": 1 / len(sizes[1]) if trainer.is_balanced else max(sizes[1]) / len(validation),
            "transport": transport_term(graph, np.random.default_rng(self._scope.seed)),
            "hops": trainer.hops,
            "width": self._width(trainer),
            "takes_matrix": self._network.takes_matrix,
            "limit": self._limit,
            "device": str(self._device),
        }

    def _probe(self, trainer: Trainer, setting: GridPoint) -> Row:
        peak = trainer.peak(trainer.largest_batch(setting, self._seed(0)), self._limit)
        in_batch = sampling_term(trainer.graph, GridPoint(ALL, setting.fan_out))
        return {"peak": peak, "sampling": sampling_term(trainer.graph, setting), "fan_out_term": in_batch}

    def _refuse_if_nothing_fits(self, trainer: Trainer, grid: list[GridPoint]) -> None:
        batch = trainer.largest_batch(grid[0], self._seed(0))
        usable = usable_bytes(self._device)
        try:
            need = trainer.peak(batch, usable)
        except Diverged:
            raise InputError(
                f"{trainer.graph.name}: the untrained network's loss is not finite. Scale the features."
            ) from None
        if need is not None and need <= self._limit:
            return
        room = (
            f"--memory {format_bytes(self._limit)}" if need else f"this machine's {format_bytes(usable)} for training"
        )
        smaller = "smaller --batch-sizes or --fan-outs, or a smaller network"
        raise InputError(
            f"No setting fits {room}. The smallest, {grid[0].name}, needs {format_bytes(need) if need else 'more'}. "
            f"{'Raise --memory, or give' if need else 'Give'} {smaller}."
        )

    def _note_if_inexact(self, trainer: Trainer) -> None:
        graph, module = trainer.graph, trainer.module(0).eval()
        nodes, rng = graph.training[:_COMPARED_NODES], np.random.default_rng(0)
        whole = whole_graph(graph, nodes)
        if not trainer.can_evaluate(whole):
            return
        with torch.no_grad():
            batches = (whole, trainer.sampler.sample(nodes, ALL, trainer.hops, rng))
            exact, batched = (trainer.outputs(module, trainer.inputs(batch)) for batch in batches)
        if not torch.allclose(exact, batched, rtol=1e-3, atol=1e-4):
            self._scope.note(
                f"Even with all neighbours to {trainer.hops} hops, your module answers otherwise on a batch than on "
                "the full graph. It may look further than --layers, or use the subgraph's degrees, as GCNConv does."
            )
