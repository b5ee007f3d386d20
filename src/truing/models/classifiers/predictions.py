"""A classifier's predictions on its test rows, which `utility` and `drift` measure once between them."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import torch
from torch.nn import functional

from truing.core.errors import NotApplicable
from truing.core.evidence import Evidence, Row
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import count
from truing.data.labelled import Labelled, read_labelled
from truing.models.classifiers.labels import class_numbers
from truing.models.classifiers.model import Classifier
from truing.models.classifiers.settings import LabelledTest

_TABLE = "predictions"
_QUICK_ROWS = 500
_MAX_LOSS = 1e4  # A masked output is minus infinity, which JSON cannot hold.


class PredictionCheck:
    """The base of a check on a classifier's predictions. A subclass adds `judge`."""

    def __init__(self, settings: LabelledTest, scope: Scope) -> None:
        if settings.labelled is None:
            raise NotApplicable(
                "A classifier is measured on rows that it was not trained on. Give them with --labelled."
            )
        self._scope = scope
        reader = partial(read_labelled, label=settings.label, inputs=settings.inputs)
        self._all = scope.read("labelled", settings.labelled, reader)
        self.rows = scope.select(self._all, "labelled rows", quick=_QUICK_ROWS)

    def admit(self, model: Classifier) -> dict[str, Work]:
        class_numbers(self._all, model, self._scope.note)
        return {_TABLE: Work(read_tokens=len(self.rows) * model.tokens(self.rows[0].input))}

    def measure(self, model: Classifier, evidence: Evidence) -> None:
        numbers = class_numbers(self._all, model, lambda _: None)
        names = dict(enumerate(model.classes)) | {at: label for label, at in numbers.items()}

        def predictions(batch: list[Labelled]) -> Iterator[Row]:
            logits = model.logits([row.input for row in batch])
            own = torch.tensor([numbers[row.label] for row in batch])
            losses = functional.cross_entropy(logits, own, reduction="none").clamp(max=_MAX_LOSS)
            for loss, chosen, right in zip(losses.tolist(), logits.argmax(1).tolist(), own.tolist(), strict=True):
                found = {"predicted": names.get(chosen, str(chosen)), "right": chosen == right, "loss": loss}
                yield {"loss": None} if math.isnan(loss) else found

        evidence.collect(_TABLE, self.rows, predictions, batch_size=model.batch_size, label="classifying")

    def scored(self, card: Scorecard, *sources: Evidence | None) -> list[dict[str, Row]]:
        """Each source's predictions, on the rows that all of them could score. The card is told of the others."""
        tables = [source.rows(_TABLE) for source in sources if source]
        broken = {row.id for row in self.rows if any(table[row.id]["loss"] is None for table in tables)}
        record_rows(card, self.rows, broken)
        return [{row.id: table[row.id] for row in self.rows if row.id not in broken} for table in tables]


def record_rows(card: Scorecard, rows: Sequence[Labelled], broken: Collection[str]) -> None:
    """`broken` holds the ids of those whose logits are not finite, which put the finding in doubt."""
    for row in rows:
        reason = "the logits are not finite" if row.id in broken else None
        card.item(row.id, unscored=reason, place=row.record.place, label=row.label)
    if broken:
        advice = "Run it with --dtype float32. If that changes nothing, the weights are broken."
        card.doubt(f"the logits are not finite on {count(len(broken), 'row')}", advice)
