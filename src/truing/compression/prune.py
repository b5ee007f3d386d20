"""The `prune` repair: a pruned model that plain transformers loads."""

from pathlib import Path

from truing.compression.pruning import Pruning
from truing.compression.settings import Prune
from truing.compression.sparsity import Sparsity
from truing.core.findings import Artefact
from truing.core.scope import Scope
from truing.core.wording import number
from truing.models.language import LanguageModel
from truing.models.layers import find_blocks, matrices


class PruneRemedy:
    def __init__(self, settings: Prune, model: LanguageModel, scope: Scope) -> None:
        self._settings = settings
        self._pruning = Pruning(settings.method, Sparsity.parse(settings.sparsity), settings, model, scope)
        self.work = self._pruning.work
        scope.hold_out(self._pruning.calibration_texts)
        if settings.calibration is not None and not self._pruning.calibration_texts:
            scope.note("Magnitude pruning uses no calibration text.")

    def write(self, model: LanguageModel, staging: Path, scratch: Path) -> Artefact:
        pruned = model.altered(lambda copy: self._pruning.apply(copy, scratch), lossless=True)
        return save_pruned(pruned, staging, self._settings.method)


def save_pruned(model: LanguageModel, staging: Path, how: str) -> Artefact:
    total, sparsity = _size_and_sparsity(model)
    model.save(staging / "model")
    return Artefact(
        path="model",
        loader="model",
        summary=f"Pruned with {how}: {number(sparsity, 'share')} of the {total:,} linear weights in the blocks are "
        "zero. They are stored as zeros, so the file is no smaller.",
        details={"sparsity": sparsity, "prunable_weights": total},
    )


def _size_and_sparsity(model: LanguageModel) -> tuple[int, float]:
    weights = [layer.weight for block in find_blocks(model.network) for layer in matrices(block)]
    total = sum(weight.numel() for weight in weights)
    return total, 1 - sum(int(weight.count_nonzero()) for weight in weights) / total
