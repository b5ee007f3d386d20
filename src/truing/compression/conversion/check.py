"""The `conversion` check. It reads both files as they are stored, and runs neither."""

from collections.abc import Iterable, Iterator
from typing import Any

from truing.compression.conversion.architecture import compare_settings
from truing.compression.conversion.checkpoints import Checkpoint, open_checkpoint
from truing.compression.conversion.differences import Difference, parting
from truing.compression.conversion.templates import compare_templates
from truing.compression.conversion.tensors import TensorComparison
from truing.compression.conversion.tokens import (
    compare_added_tokens,
    compare_start_tokens,
    compare_stop_tokens,
    compare_tokenizers,
)
from truing.compression.settings import Conversion
from truing.core import stats
from truing.core.errors import NotApplicable
from truing.core.evidence import Evidence, Row, Trial
from truing.core.findings import Table
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work, base_model
from truing.core.wording import count, sentence
from truing.models.grading.run_policy import redacted
from truing.models.language.model import LanguageModel

_COMPARISONS = {
    "chat template": compare_templates,
    "stop tokens": compare_stop_tokens,
    "start token": compare_start_tokens,
    "added tokens": compare_added_tokens,
    "tokenizer": compare_tokenizers,
    "settings": compare_settings,
}
_TENSORS = "tensors"
_CONVERT_AGAIN = "Convert the original again, with its own tokenizer and configuration. The model needs no repair."
_IF_MEANT = "If the difference is meant, as after fine-tuning, add --expect-changes."
_MAX_PER_PART = 20


class ConversionCheckImpl(CheckImpl):
    def __init__(self, settings: Conversion, scope: Scope) -> None:
        self._settings, self._scope = settings, scope
        self._original: Checkpoint | None = None

    def admit(self, model: Any) -> dict[str, Work]:
        if not self._scope.has_original:
            raise NotApplicable(
                "conversion compares two files. Give the model that this was made from with --original."
            )
        _open(model)
        return {}

    def measure(self, model: Any, evidence: Evidence) -> None:
        """The original comes first, and is only kept."""
        if (original := self._original) is None:
            self._original = _open(model)
        else:
            evidence.extend("conversion", lambda stored: self._compare(original, _open(model), stored))

    def judge(self, trial: Trial, card: Scorecard) -> str:
        if trial.before is None:
            return "this is what the shipped file is compared with"
        failing = ("fault",) if self._settings.expect_changes else ("fault", "change")
        rows, faults, listing = trial.evidence.rows("conversion"), 0, []
        for part, row in rows.items():
            wrong = [one for one in row["differences"] if one["severity"] in failing]
            others = [one for one in row["differences"] if one not in wrong]
            if wrong:
                is_certain = any(one["severity"] == "fault" for one in wrong)
                card.fail(_first_of(wrong), _CONVERT_AGAIN if is_certain else f"{_CONVERT_AGAIN} {_IF_MEANT}")
            if others:
                card.note(sentence([_first_of(others)]))
            card.item(part, {"faults": len(wrong)})
            faults += len(wrong)
            for one in wrong + others:
                listing.append([part, sentence([one["says"]]), one["original"], one["shipped"]])
        card.confirm()
        card.add("faults", stats.census(faults, len(rows)))
        tensors = rows[_TENSORS]
        if tensors["compared"]:
            card.add("weight_error", stats.census(tensors["error"], tensors["compared"]))
        if listing:
            card.add_table(Table(title="Differences", headings=["Part", "What", "Original", "Shipped"], rows=listing))
        parts = "chat template, tokenizer, start and stop tokens, added tokens and settings"
        compared = f"{tensors['compared']:,} of them compared with the original's"
        return f"no fault in its {parts}, nor in {count(tensors['read'], 'tensor')}, {compared}"

    def _compare(self, original: Checkpoint, shipped: Checkpoint, stored: dict[str, Row]) -> Iterator[Row]:
        for part, compare in _COMPARISONS.items():
            if part not in stored:
                yield self._row(part, compare(original, shipped))
        if _TENSORS not in stored:
            tensors = TensorComparison(original, shipped)
            figures = {"read": tensors.read, "compared": len(tensors.errors), "error": tensors.matrix_error}
            yield self._row(_TENSORS, tensors.differences()) | figures

    def _row(self, part: str, differences: Iterable[Difference]) -> Row:
        """A template may hold a secret of the policy, which is redacted before anything is cut out of it."""
        found = []
        for one in sorted(differences, key=lambda one: ("fault", "change", "note").index(one.severity))[:_MAX_PER_PART]:
            says, old, new = (redacted(text, self._scope) for text in (one.says, one.original, one.shipped))
            if one.is_text:
                quotes = parting(old, new)
                says += f": {quotes[0]} became {quotes[1]}" if new else f", where the original writes {quotes[0]}"
            found.append({"severity": one.severity, "says": says, "original": old, "shipped": new})
        return {"id": part, "differences": found}


def _open(model: Any) -> Checkpoint:
    base = base_model(model)
    if not (checkpoint := isinstance(base, LanguageModel) and open_checkpoint(base)):
        raise NotApplicable(f"conversion reads a language model's files, and {model.name} has none to read.")
    return checkpoint


def _first_of(differences: list[Row]) -> str:
    return differences[0]["says"] + f" (and {len(differences) - 1} more of this kind)" * (len(differences) > 1)
