"""Gradual pruning: the sparsity rises in stages, and weights and 2:4 masks are trained after each."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from functools import partial
from pathlib import Path

import torch
from torch import nn

from truing.compression.checkpoints import Checkpoints, Extras
from truing.compression.flexhinm.gates import Gates, initial_log_alpha, penalty, temperature_at
from truing.compression.flexhinm.layout_search import choose_layout, narrow_layout
from truing.compression.flexhinm.pruning import FlexHinmPruning, kept_shares
from truing.compression.flexhinm.training_data import read_training_data
from truing.compression.pruning import Prunable
from truing.compression.settings import Prune
from truing.compression.sparsity import Sparsity
from truing.core import distributed
from truing.core.fingerprints import derive_seed
from truing.core.scope import Scope
from truing.core.subjects import Work
from truing.core.wording import count, listed, number
from truing.models.nn.layers import Matrix
from truing.models.packed.layout import KEPT_OF_GROUP, Layout, tiled, vectors
from truing.training.loop import Procedure, Update, batch_at, train_steps
from truing.training.settings import RATE_TIMES_WIDTH, TrainingConfig

STAGES = tuple(Fraction(eighths, 8) for eighths in (4, 5, 6, 7))
_LEARNING_SHARE = 0.6  # Of a stage's steps. The masks are then hardened, and the weights train on under them.
# Under Adam, noise alone moves a log alpha by about its learning rate times the root of the steps. That must overturn
# only near ties, or a short stage ends with random masks.
_MASK_DRIFT = 0.6


class GradualPruning(FlexHinmPruning):
    """Each stage prunes block by block, which narrows every layout, and then fine-tunes."""

    def __init__(self, settings: Prune, sparsity: Sparsity, model: Prunable, scope: Scope) -> None:
        self._shares = [*(share for share in STAGES if share < sparsity.share), sparsity.share]
        batches = len(self._shares) * settings.steps
        self._data = read_training_data(settings, batches, model, scope)
        calibration = settings.data if settings.calibration is None else settings.calibration
        settings = settings.model_copy(update={"calibration": calibration, "update": False})  # Training does that.
        super().__init__(settings, sparsity, model, scope)
        # The last two layers are an MLP's, and one of them reads as many inputs as the model is wide.
        width = min(layer.weight.shape[1] for layer in self.layers(model, model.skeleton)[-2:])
        self._learning_rate = settings.rate or RATE_TIMES_WIDTH / width
        self._layouts: dict[str, Layout] = {}
        self._stage, self._note = 0, scope.note
        self.work = Work(read_tokens=self.work.read_tokens * len(self._shares)) + self._data.work
        stages = listed([str(Sparsity(share)) for share in self._shares])
        steps = count(settings.steps, "step")
        scope.note(f"Pruned to {stages}, with {steps} at a rate of {self._learning_rate:.2g} after each.")

    def apply(self, model: Prunable, scratch: Path) -> None:
        self._layouts = {}
        for stage, share in enumerate(self._shares):
            self._stage, self._sparsity, folder = stage, Sparsity(share), scratch / f"stage-{stage}"
            super().apply(model, folder)
            distributed.barrier("the layouts")  # All read those that the first has saved.
            self._train(model, folder)

    def result_of(self, scratch: Path, layer: Matrix) -> tuple[Layout, list[float]]:
        """The shares are of the importance as it stood when the last stage began."""
        return self._layouts[layer.name], super().result_of(scratch / f"stage-{self._stage}", layer)[1]

    def _prune_layer(self, layer: Matrix, input_stats: torch.Tensor | None) -> Extras:
        importance, final = self._importance(layer, input_stats), self._kept[layer.name]
        inputs, share = importance.shape[1], self._shares[self._stage]
        # A group holds two weights of a row, so the stages can only differ by an even number.
        pairs = min(round(((1 - share) * inputs - final) / KEPT_OF_GROUP), (inputs - final) // KEPT_OF_GROUP)
        kept = final if share == self._shares[-1] else final + KEPT_OF_GROUP * max(0, pairs)
        rng = self._rng(layer)
        if old := self._layouts.get(layer.name):
            layout, is_new = narrow_layout(importance, old.to(importance.device), kept, self._settings, rng)
        else:
            layout = choose_layout(importance, kept, self._settings, rng)
            is_new = layout.kept.new_ones(layout.groups.shape[:2])
        is_open = is_new & (self._settings.masks == "learned")
        allowed = layout.spread(is_open.new_ones(()), layout.kept | is_open[..., None, None])
        layer.weight.masked_fill_(~allowed, 0)
        start = initial_log_alpha(vectors(tiled(importance, layout.rows, layout.tile_rows), layout.groups)[is_open])
        return layout.as_tensors() | {"shares": kept_shares(importance, layout), "open": is_open, "log_alpha": start}

    def _train(self, model: Prunable, folder: Path) -> None:
        settings, gates = self._settings, {}
        for layer in self.layers(model, model.network):
            layout, _ = super().result_of(folder, layer)
            extras = Checkpoints(folder).extras(layer.name)
            gates[layer.name] = Gates(layer, layout, extras["open"], extras["log_alpha"])
        learned = {f"gates.{name}": one.log_alpha for name, one in gates.items() if one.log_alpha.numel()}
        learning = max(1, round(_LEARNING_SHARE * settings.steps)) if learned else 0
        training = TrainingConfig(
            steps=settings.steps,
            learning_rate=self._learning_rate,
            batch_size=self._data.batch_size,
            seed=derive_seed(self._seed, "stage", self._stage),
        )

        def loss(network: nn.Module, step: int) -> torch.Tensor:
            temperature = temperature_at(step / max(1, learning - 1)) if step < learning else None
            samples = [one.sample(temperature) for one in gates.values()]
            batch = batch_at(step, self._data.rows, training.batch_size, training.seed)
            task = self._data.loss(model, network, batch)
            return task if temperature is None else task + penalty(samples)

        def updates(network: nn.Module, step: int) -> Iterator[Update]:
            yield Update(partial(loss, network, step))

        gate_rate = _MASK_DRIFT / math.sqrt(max(1, learning))
        procedure = Procedure(updates, extra=learned, extra_learning_rate=gate_rate, needs_replicas=True)
        with ExitStack() as attached:
            for one in gates.values():
                attached.enter_context(one.attached())
            label = f"training at {self._sparsity}"
            train_steps(model.network, procedure, training, checkpoint=folder / "training.safetensors", label=label)
        if learned:
            changed = number(float(torch.cat([one.changed() for one in gates.values()]).float().mean()), "share")
            self._note(f"At {self._sparsity}, learning changed the greedy choice in {changed} of the new 2:4 groups.")
        self._layouts = {name: one.hardened().to("cpu") for name, one in gates.items()}
        for layer in self.layers(model, model.network):
            layer.weight.masked_fill_(~self._layouts[layer.name].mask().to(layer.weight.device), 0)
