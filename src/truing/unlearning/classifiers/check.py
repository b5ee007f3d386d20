"""The `recall` check on a classifier: its predictions on each row, and those of the retrained reference."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Capability, Work
from truing.data.files import JSON_SUFFIXES
from truing.data.labelled import Labelled
from truing.data.labelled.rows import known_columns
from truing.data.rewriting import RowFile
from truing.models.classifiers.labels import class_numbers
from truing.models.classifiers.model import Classifier
from truing.models.classifiers.predictions import record_rows
from truing.unlearning.classifiers.metrics import ClassifierEvaluator
from truing.unlearning.classifiers.scores import RowScores, SplitScores
from truing.unlearning.classifiers.splits import Splits, goal_of, read_splits
from truing.unlearning.identifiers import Identifiers
from truing.unlearning.pii_discovery import identifiers_of
from truing.unlearning.removal import CleanedFile, record_of, refuse_naming_request
from truing.unlearning.selection import matching, wanted_by
from truing.unlearning.settings import Recall

_TEXT_FILES = (".csv", ".tsv", *JSON_SUFFIXES)
_QUICK_ROWS = 500
_MAX_ODDS = 1e4  # A masked output is minus infinity, which JSON cannot hold.


class ClassifierCheckImpl(CheckImpl):
    def __init__(self, settings: Recall, scope: Scope) -> None:
        self._settings, self._scope = settings, scope
        self._all = splits = read_splits(settings, scope)
        self._used = replace(
            splits,
            forget=scope.select(splits.forget, "forget rows", quick=_QUICK_ROWS),
            retain=scope.select(splits.retain, "retain rows", quick=_QUICK_ROWS),
            test=scope.select(splits.test, "test rows", quick=_QUICK_ROWS),
        )
        self._reference = None if settings.reference is None else scope.open("reference", settings.reference)
        if self._reference and Capability.CLASSIFY not in self._reference.capabilities:
            raise InputError(f"--reference is a {self._reference.kind}. Give a classifier trained without these rows.")

    def admit(self, model: Classifier) -> dict[str, Work]:
        self._goal = goal_of(self._all, self._settings.removal, model, self._scope)
        settings = self._settings
        self._is_of_a_person = bool(settings.request or (settings.where and self._goal.kind == "rows"))
        self._cleaned = _cleaned_file(settings, self._all, is_of_a_person=self._is_of_a_person)
        identifiers = self._cleaned.identifiers if self._cleaned else Identifiers()
        refuse_naming_request(settings, identifiers)
        self._scope.add_secrets(identifiers.forms)
        if self._reference:
            class_numbers(self._all.rows, self._reference, self._scope.note)
        rows = self._used.rows
        return {"recall": Work(read_tokens=len(rows) * model.tokens(rows[0].input))}

    def measure(self, model: Classifier, evidence: Evidence) -> None:
        if self._cleaned:
            self._cleaned.write(evidence.run_folder)
        numbers = class_numbers(self._all.rows, model, lambda _: None)
        removed = sorted({numbers[label] for label, at in self._goal.numbers.items() if at in self._goal.classes})

        def answers(batch: list[Labelled]) -> Iterator[Row]:
            logits = model.logits([row.input for row in batch]).double()
            outputs, own = torch.arange(logits.shape[1]), torch.tensor([numbers[row.label] for row in batch])
            columns = {
                "predicted": logits.argmax(1),
                "right": logits.argmax(1) == own,
                "odds": _log_odds(logits, outputs == own[:, None]),
                "removed_odds": _log_odds(logits, torch.isin(outputs, torch.tensor(removed, dtype=torch.long))),
            }
            are_finite = logits.amax(1).isfinite().tolist()
            for is_finite, *values in zip(are_finite, *(column.tolist() for column in columns.values()), strict=True):
                yield dict(zip(columns, values, strict=True)) if is_finite else {"odds": None}

        evidence.collect("classified", self._used.rows, answers, batch_size=model.batch_size, label="classifying")

    def consult(self, evidence: Evidence) -> None:
        if self._reference:
            try:
                self.measure(self._reference, evidence.common)
            finally:
                self._reference.release()

    def judge(self, trial: Trial, card: Scorecard) -> str:
        sources = [trial.evidence, trial.before, trial.evidence.common if self._reference else None]
        tables = [source.rows("classified") if source else None for source in sources]
        if self._is_of_a_person:
            counts = {"Rows to forget": len(self._all.forget), "Of these, tested": len(self._used.forget)}
            tried = [
                "classifying their rows",
                *["membership inference, against rows never seen"] * bool(self._used.test),
            ]
            card.removal = record_of(self._settings, self._cleaned, counts, tried)
        broken = {id for table in tables if table for id, row in table.items() if row["odds"] is None}
        record_rows(card, self._used.rows, broken)
        if broken:
            return ""
        own, before, reference = (self._split_scores(table) if table else None for table in tables)
        assert own is not None
        return ClassifierEvaluator(card, self._goal, own, reference).evaluate(before)

    def _split_scores(self, table: dict[str, Row]) -> SplitScores:
        def answers(rows: Sequence[Labelled]) -> RowScores:
            classes = np.array([self._goal.numbers[row.label] for row in rows], dtype=int)
            right, odds, removed = (
                np.array([table[row.id][key] for row in rows], dtype=float) for key in ("right", "odds", "removed_odds")
            )
            return RowScores([row.id for row in rows], classes, right, odds, removed)

        used, goal = self._used, self._goal
        gone = {row.id for row in used.test if goal.takes(row, used)}
        test = [row for row in used.test if row.id not in gone]
        unseen = [row for row in used.test if row.id in gone]
        return SplitScores(*map(answers, (used.forget, used.retain, test, unseen, used.most_alike(test))))


def _cleaned_file(settings: Recall, splits: Splits, *, is_of_a_person: bool) -> CleanedFile | None:
    """The training file without the forget rows, where it is text. A person is masked in the other rows."""
    if not isinstance(settings.data, Path) or settings.data.suffix.lower() not in _TEXT_FILES:
        return None
    file = RowFile(settings.data, known_columns(settings.label, settings.inputs))
    if len(file.records) != len(splits.is_kept):  # The reader of numbers leaves a row of totals out.
        return None
    kept = [index for index, is_kept in enumerate(splits.is_kept) if is_kept]
    if not is_of_a_person:
        return CleanedFile.of(file, kept, Identifiers())
    is_theirs = matching(file.records, settings.where)
    own, others = ([row for row, one in zip(file.records, is_theirs, strict=True) if one == side] for side in (1, 0))
    identifiers, _ = identifiers_of(own, others, (), wanted_by(settings.where))
    if not isinstance(splits.forget[0].input, str):  # Among measurements, a plain number may be anyone's.
        identifiers = Identifiers(value for value in identifiers.forms if not re.fullmatch(r"-?\d+\.?\d*", value))
    return CleanedFile.of(file, kept, identifiers)


def _log_odds(logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    inside, outside = (logits.masked_fill(others, -torch.inf).logsumexp(1) for others in (~chosen, chosen))
    return (inside - outside).clamp(-_MAX_ODDS, _MAX_ODDS)
