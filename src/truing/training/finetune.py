"""Supervised fine-tuning on a user's rows, within a budget of steps."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.settings import source_name
from truing.core.subjects import Work
from truing.data import samples
from truing.data.documents import Document, read_documents
from truing.models.diffusion.model import DiffusionModel
from truing.models.language.model import LanguageModel
from truing.models.text.tokenization import Tokens
from truing.training.loop import train
from truing.training.objectives import next_token_loss
from truing.training.settings import Finetune, Finetuning, TrainingConfig, default_learning_rate

Tunable = LanguageModel | DiffusionModel

_WINDOW = 256


def training_rows(
    documents: Sequence[Document], total_rows: int, name: str, model: Tunable
) -> tuple[list[Tokens], Work]:
    """The documents in windows, and the work of training on `total_rows` of them."""
    encode = model.encoder.training_examples if isinstance(model, DiffusionModel) else model.encoder.document
    rows = [row for document in documents for row in encode(document, _WINDOW) if row.scored]
    if not rows:
        raise InputError(f"{name} holds no token to train on. Give more text.")
    return rows, Work(trained_tokens=total_rows * sum(len(row.ids) for row in rows) // len(rows))


class FinetuneJob:
    """One fine-tuning run. The seed samples its rows, so two overlapping files are trained on overlapping rows."""

    def __init__(
        self, settings: Finetuning, documents: Sequence[Document], name: str, model: Tunable, scope: Scope
    ) -> None:
        self._training = TrainingConfig(
            steps=settings.finetune_steps,
            learning_rate=settings.finetune_rate or default_learning_rate(settings.finetune_weights),
            weights=settings.finetune_weights,
            seed=scope.seed,
        )
        total_rows = self._training.steps * self._training.batch_size
        chosen = scope.shuffled(documents)[:total_rows]
        self._rows, self.work = training_rows(chosen, total_rows, name, model)
        self.budget = (
            f"{self._training.steps} steps ({settings.finetune_weights}, rate {self._training.learning_rate:g}) "
            f"on {len(chosen):,} of the {len(documents):,} rows of {name}"
        )

    def apply(self, model: Tunable, scratch: Path | None = None) -> None:
        checkpoint = scratch / "training.safetensors" if scratch else None
        run = partial(
            train, model.network, self._rows, settings=self._training, checkpoint=checkpoint, label="finetune"
        )
        if isinstance(model, DiffusionModel):
            run(model.loss, needs_replicas=True)  # The number of its passes depends on the rows.
        else:
            run(next_token_loss)


class FinetuneStep(FinetuneJob):
    def __init__(self, settings: Finetune, _argument: None, model: Tunable, scope: Scope) -> None:
        documents = scope.read("finetune_data", settings.finetune_data, read_documents, sample=samples.FINETUNING)
        super().__init__(settings, documents, source_name(settings.finetune_data) or "the bundled sample", model, scope)
        scope.note(f"The finetune step ran {self.budget}.")
