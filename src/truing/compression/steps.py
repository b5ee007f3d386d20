"""Rounding and pruning as shipping steps."""

from pathlib import Path

from truing.compression.pruning import Prunable, Pruning
from truing.compression.rounding import round_int4, round_int8
from truing.compression.sparsity import Sparsity
from truing.core import progress
from truing.core.components import Step
from truing.core.scope import Scope
from truing.core.subjects import Work
from truing.models.local import LocalModel

_ROWS_AT_A_TIME = 2048  # Bounds the float32 temporaries of a large matrix.


class RoundingStep:
    work = Work()

    def __init__(self, settings: Step, _argument: None, model: LocalModel, _scope: Scope) -> None:
        self._name = settings.name
        model.weight_groups(model.skeleton)

    def apply(self, model: LocalModel, _scratch: Path) -> None:
        rounded = {"int8": round_int8, "int4": round_int4}[self._name]
        for block in progress.track(model.weight_groups(model.network), self._name):
            for layer in block:
                for rows in layer.weight.split(_ROWS_AT_A_TIME):
                    rows.copy_(rounded(rows))


class PruningStep(Pruning):
    def __init__(self, settings: Step, sparsity: Sparsity, model: Prunable, scope: Scope) -> None:
        super().__init__(settings.name, sparsity, settings, model, scope)
