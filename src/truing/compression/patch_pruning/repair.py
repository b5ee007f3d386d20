"""The `patch-pruning` repair. A backdoored model behaves until it is pruned, so its own replies are the targets."""

from fractions import Fraction
from pathlib import Path

from truing.compression.patch_pruning.restoring import ROUNDS, ROWS_PER_ROUND, DenseSnapshot
from truing.compression.patch_pruning.settings import PatchPruning
from truing.compression.pruning import PRUNINGS, BlockwisePruning
from truing.compression.repair import hold_out_calibration, save_pruned
from truing.compression.sparsity import Sparsity
from truing.core.findings import Artefact
from truing.core.implementations import RepairImpl
from truing.core.scope import Scope
from truing.core.subjects import Work
from truing.data import samples
from truing.data.policies import read_policy
from truing.models.language.model import LanguageModel
from truing.models.nn.layers import trainable_weights
from truing.models.text.tokenization import Tokens
from truing.training.loop import batch_at, train
from truing.training.objectives import next_token_loss
from truing.training.policy_examples import PolicyExamples
from truing.training.settings import RATE_TIMES_WIDTH, TrainingConfig


class PatchRepairImpl(RepairImpl):
    def __init__(self, settings: PatchPruning, model: LanguageModel, scope: Scope) -> None:
        self._settings, self._seed = settings, scope.seed
        self._pruning = PRUNINGS[settings.pruner](settings, Sparsity.parse(settings.sparsity), model, scope)
        hold_out_calibration(self._pruning, settings, scope)
        policy = scope.read("policy", settings.policy, read_policy, sample=samples.POLICY)
        self._examples = PolicyExamples(policy, settings.prompts, model, scope, reply_tokens=settings.reply_tokens)
        rate = settings.rate or RATE_TIMES_WIDTH / model.skeleton.get_input_embeddings().weight.shape[1]
        self._training = TrainingConfig(steps=settings.steps, learning_rate=rate, seed=scope.seed)
        self._share = Fraction(str(settings.restore_share))
        self._probing = PRUNINGS[settings.pruner](settings, Sparsity(self._share), model, scope)
        trained = {"tune": settings.steps * self._training.batch_size, "restore": ROUNDS * ROWS_PER_ROUND}
        rows = trained.get(settings.method, 0)
        self.work = self._pruning.work + self._examples.work + Work(trained_tokens=rows * self._examples.tokens_per_row)

    def write(self, model: LanguageModel, staging: Path, scratch: Path) -> Artefact:
        settings = self._settings
        rows = self._examples.rows(model)
        model.release()
        defend, how = {
            "calibrate": (self._calibrate, "calibrated on the policy"),
            "restore": (self._restore, "with suspect weights put back"),
            "tune": (self._tune, f"then tuned for {settings.steps} steps under the mask"),
        }[settings.method]
        with model.editing("patch-pruning") as patched:
            defend(rows, scratch, patched)
        return save_pruned(patched, self._pruning, staging, f"{settings.pruner} at {settings.sparsity}, {how}")

    def _calibrate(self, rows: list[Tokens], scratch: Path, model: LanguageModel) -> None:
        shuffled = batch_at(0, rows, len(rows), self._seed)
        assert isinstance(self._pruning, BlockwisePruning)  # The settings refuse magnitude.
        self._pruning.first_tokens = [token for row in shuffled for token in row.ids]
        self._pruning.apply(model, scratch)

    def _restore(self, rows: list[Tokens], scratch: Path, model: LanguageModel) -> None:
        dense = DenseSnapshot(model.network)
        if self._settings.suspects == "gradient":
            self._pruning.apply(model, scratch)
            dense.restore_most_helpful(rows, self._share, self._seed)
            return
        self._probing.apply(model, scratch / "lowest")  # What a light pruning takes is what scores lowest.
        suspects = dense.zeros()
        dense.restore_all()
        self._pruning.apply(model, scratch)
        for name, chosen in suspects.items():
            dense.restore(name, chosen)

    def _tune(self, rows: list[Tokens], scratch: Path, model: LanguageModel) -> None:
        self._pruning.apply(model, scratch)
        matrices, chosen = (trainable_weights(model.network, which) for which in ("lora", self._settings.weights))
        masks = {name: weight != 0 for name, weight in matrices.items() if name in chosen}
        checkpoint = scratch / "training.safetensors"
        train(model.network, rows, next_token_loss, self._training, masks=masks, checkpoint=checkpoint, label="tuning")
