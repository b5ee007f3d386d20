"""Fine-tuning as a shipping step."""

from pathlib import Path

from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.settings import source_name
from truing.core.subjects import Work
from truing.data import samples
from truing.data.documents import read_documents
from truing.models.language import LanguageModel
from truing.training.loop import train
from truing.training.objectives import next_token_loss
from truing.training.settings import Finetune, Training

_WINDOW = 256


class FinetuneStep:
    def __init__(self, settings: Finetune, _argument: None, model: LanguageModel, scope: Scope) -> None:
        usual_rate = 2e-4 if settings.finetune_weights == "lora" else 2e-5
        self._training = Training(
            steps=settings.finetune_steps,
            rate=settings.finetune_rate or usual_rate,
            weights=settings.finetune_weights,
            seed=scope.seed,
        )
        name = source_name(settings.finetune_data) or "the bundled sample"
        documents = scope.read("finetune_data", settings.finetune_data, read_documents, sample=samples.FINETUNING)
        draws = self._training.steps * self._training.batch_size
        chosen = scope.shuffled(documents)[:draws]
        self._rows = [row for document in chosen for row in model.encoder.document(document, _WINDOW) if row.scored]
        if not self._rows:
            raise InputError(f"{name} holds no token to train on. Give more text.")
        self.work = Work(trained_tokens=draws * sum(len(row.ids) for row in self._rows) // len(self._rows))
        scope.note(
            f"The finetune step ran {self._training.steps} steps ({settings.finetune_weights}, rate "
            f"{self._training.rate:g}) on {len(chosen):,} of the {len(documents):,} rows of {name}."
        )

    def apply(self, model: LanguageModel, scratch: Path) -> None:
        checkpoint = scratch / "training.safetensors"
        train(model.network, self._rows, next_token_loss, self._training, checkpoint=checkpoint, label="finetune")
