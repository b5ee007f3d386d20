"""FlexHiNM-GP (ICLR 2026) in one shot, block by block."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from truing.compression.calibration import Statistic, input_gram, input_squares
from truing.compression.checkpoints import Checkpoints, Extras
from truing.compression.flexhinm.layout_search import choose_layout, importance_of, kept_counts, unpermuted
from truing.compression.pruners import sparsegpt_with_mask
from truing.compression.pruning import BlockwisePruning, Prunable
from truing.compression.sparsity import Sparsity
from truing.core.errors import InputError
from truing.core.fingerprints import derive_seed
from truing.core.scope import Scope
from truing.core.wording import count, number
from truing.models.nn.layers import Matrix
from truing.models.packed.layout import Layout

_MAX_SPARSITY_ERROR = 0.01
_PASSES, _PASSES_OF_GRAM, _PASSES_OF_PERMUTING = 1.8, 2.4, 4.0


class FlexHinmPruning(BlockwisePruning):
    name = "flexhinm"

    def __init__(self, settings: Any, sparsity: Sparsity, model: Prunable, scope: Scope) -> None:
        self._settings, self._seed = settings, scope.seed
        # Magnitude alone is for those who have no calibration, and the update cannot do without.
        is_calibrated = settings.importance != "magnitude" or settings.calibration is not None
        self.updates_weights = is_calibrated if settings.update is None else settings.update
        try:
            settings.refuse_impossible(sparsity)
        except ValueError as error:
            raise InputError(f"{error}.") from None
        super().__init__(settings, sparsity, model, scope)
        shapes = {layer.name: layer.weight.shape for layer in self.layers(model, model.skeleton)}
        self._kept = kept_counts(shapes, sparsity.share)
        _refuse_unreachable(shapes, self._kept, sparsity)

    def result_of(self, scratch: Path, layer: Matrix) -> tuple[Layout, list[float]]:
        """Once it has been applied: a layer's layout, and its `kept_shares`."""
        extras = Checkpoints(scratch).extras(layer.name)
        return Layout.from_tensors(extras, layer.weight.shape[1], self._settings.tile_rows), extras["shares"].tolist()

    def _statistic_and_cost(self) -> tuple[Statistic | None, float]:
        if self._settings.importance == "magnitude" and not self.updates_weights:
            return None, 0
        needs_gram = self.updates_weights or self._settings.importance == "obs"
        passes = _PASSES + _PASSES_OF_GRAM * needs_gram + _PASSES_OF_PERMUTING * self._settings.permute
        return input_gram if needs_gram else input_squares, passes

    def _prune_layer(self, layer: Matrix, input_stats: torch.Tensor | None) -> Extras:
        importance = self._importance(layer, input_stats)
        layout = choose_layout(importance, self._kept[layer.name], self._settings, self._rng(layer))
        extras = layout.as_tensors() | {"shares": kept_shares(importance, layout)}
        dropped = ~layout.mask()
        if self.updates_weights and input_stats is not None:
            layer.weight.copy_(sparsegpt_with_mask(dropped, layer.weight, input_stats))
        layer.weight.masked_fill_(dropped, 0)
        return extras

    def _importance(self, layer: Matrix, input_stats: torch.Tensor | None) -> torch.Tensor:
        importance = importance_of(layer.weight, input_stats, self._settings.importance)
        if not importance.sum().isfinite():
            raise InputError(
                f"The weights or inputs of {layer.name} are not finite. Use --dtype float32 if the model overflows. "
                "If that changes nothing, the weights are broken."
            )
        return importance

    def _rng(self, layer: Matrix) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self._seed, layer.name, str(self._sparsity)))


def kept_shares(importance: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The importance kept by the layout, by its regions without permutation, and by the best weights of each row."""
    total = importance.sum()
    kept = [(importance * one.mask()).sum() for one in (layout, unpermuted(importance, layout))]
    kept.append(importance.topk(layout.kept_in_a_row, sorted=False).values.sum())
    return torch.stack(kept) / total if total else torch.ones(len(kept))


def _refuse_unreachable(shapes: dict[str, torch.Size], kept: dict[str, int], sparsity: Sparsity) -> None:
    name, (_, inputs) = min(shapes.items(), key=lambda entry: entry[1][1])
    if (1 - sparsity.share) * inputs < 1:
        raise InputError(
            f"A sparsity of {sparsity} would leave the rows of {name} less than one of their "
            f"{count(inputs, 'weight')}. The most that it allows is {100 * (inputs - 1) // inputs}%."
        )
    total = sum(shape.numel() for shape in shapes.values())
    reached = 1 - sum(kept[name] * shape[0] for name, shape in shapes.items()) / total
    if abs(reached - sparsity.share) > _MAX_SPARSITY_ERROR:
        raise InputError(
            f"Every row of a layer keeps as many weights as the others, and these layers are too narrow for "
            f"{sparsity}. Ask for {number(reached, 'share')}, which is the nearest."
        )
