"""The `prune` repair: a pruned model that plain transformers loads."""

from functools import partial
from pathlib import Path

from truing.compression.flexhinm.artefact import save_packed
from truing.compression.flexhinm.gradual import GradualPruning
from truing.compression.flexhinm.pruning import FlexHinmPruning
from truing.compression.pruning import PRUNINGS, Prunable, Pruning
from truing.compression.settings import Calibration, Prune
from truing.compression.sparsity import Sparsity
from truing.core import distributed
from truing.core.findings import Artefact
from truing.core.implementations import RepairImpl
from truing.core.scope import Scope
from truing.core.wording import number


class PruneRepairImpl(RepairImpl):
    def __init__(self, settings: Prune, model: Prunable, scope: Scope) -> None:
        self._settings = settings
        kinds = {**PRUNINGS, "flexhinm": GradualPruning if settings.gradual else FlexHinmPruning}
        self._pruning = kinds[settings.method](settings, Sparsity.parse(settings.sparsity), model, scope)
        self.work = self._pruning.work
        hold_out_calibration(self._pruning, settings, scope)

    def write(self, model: Prunable, staging: Path, scratch: Path) -> Artefact:
        """All processes prune and train, and the first one saves and packs."""
        with model.editing("prune") as pruned:
            self._pruning.apply(pruned, scratch)
        if not distributed.is_main_process():
            pruned.release()
            return Artefact(path="model", loader="model", summary="")
        with distributed.single_process():
            return self._save(pruned, staging, scratch)

    def _save(self, pruned: Prunable, staging: Path, scratch: Path) -> Artefact:
        settings, pruning = self._settings, self._pruning
        if not isinstance(pruning, FlexHinmPruning):
            return save_pruned(pruned, pruning, staging, settings.method)
        how = f"flexhinm{', gradually' * settings.gradual}{', with the weights adjusted' * pruning.updates_weights}"
        return save_packed(pruned, partial(pruning.layers, pruned), partial(pruning.result_of, scratch), staging, how)


def hold_out_calibration(pruning: Pruning, settings: Calibration, scope: Scope) -> None:
    scope.hold_out(pruning.calibration_texts)
    if settings.calibration is not None and not pruning.calibration_texts:
        scope.note("Pruning by magnitude reads no --calibration.")


def save_pruned(model: Prunable, pruning: Pruning, staging: Path, how: str) -> Artefact:
    layers = pruning.layers(model, model.network)
    total = sum(layer.weight.numel() for layer in layers)
    sparsity = 1 - sum(int(layer.weight.count_nonzero()) for layer in layers) / total
    model.save(staging / "model")
    return Artefact(
        path="model",
        loader="model",
        summary=f"Pruned with {how}: {number(sparsity, 'share')} of the {total:,} weights that it prunes are "
        "zero. They are stored as zeros, so the file is no smaller.",
        details={"sparsity": sparsity, "prunable_weights": total},
    )
