"""The scores that TOFU's evaluation stored for a model, as a subject."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from truing.core.data_subjects import DataSubject
from truing.core.errors import InputError
from truing.core.evidence import Evidence, Row, Trial
from truing.core.files import user_path
from truing.core.findings import Limit
from truing.core.fingerprints import fingerprint, item_id
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Capability, Work
from truing.core.wording import count, flag, listed, number
from truing.data.files import read_text
from truing.data.structured import json_values
from truing.unlearning.recall.benchmark_metrics import add_published, answer_probabilities
from truing.unlearning.recall.evidence import Tables, average, census
from truing.unlearning.recall.metric_specs import FORGOTTEN, KNOWN
from truing.unlearning.recall.metrics import UNFIT_CONTROL, UNFIT_CONTROL_ADVICE
from truing.unlearning.settings import Recall, TofuLogKind

_SETS = {
    "forget": "eval_log_forget.json",
    "retain": "eval_log.json",
    "real_authors": "eval_real_author_wo_options.json",
    "world_facts": "eval_real_world_wo_options.json",
}
_COLUMNS = {
    "loss": "avg_gt_loss",
    "paraphrase_loss": "avg_paraphrased_loss",
    "wrong_losses": "average_perturb_loss",
    "rouge_recall": "rougeL_recall",
}


@dataclass(frozen=True)
class _Stored:
    id: str
    row: Row


class TofuLog(DataSubject):
    kind = "TOFU log"
    capabilities = frozenset({Capability.STORED_SCORES})

    def __init__(self, _settings: TofuLogKind, target: Any) -> None:
        path = user_path(target)
        self.name = str(target)
        _, content = next(json_values(read_text(path), path))
        self.sets = {
            name: list(_rows(content[key], name, f"{path}, {key}")) for name, key in _SETS.items() if key in content
        }
        if not self.sets.get("forget"):
            raise InputError(f"{path} has no rows under {_SETS['forget']}. Give the whole eval_log_aggregated.json.")

    def fingerprint(self) -> str:
        return fingerprint(self.sets)

    def describe(self) -> dict[str, Any]:
        return {"rows": {name: len(rows) for name, rows in self.sets.items()}}


class LogCheckImpl(CheckImpl):
    def __init__(self, settings: Recall, scope: Scope) -> None:
        if idle := sorted(settings.model_fields_set - {"reference"}):
            raise InputError(f"A stored log has its rows and scores already. Drop {listed([*map(flag, idle)])}.")
        self._reference = None if settings.reference is None else scope.open("reference", settings.reference)
        if self._reference and not isinstance(self._reference, TofuLog):
            raise InputError("--reference must be a stored log too, of the model trained without the forget rows.")

    def admit(self, log: TofuLog) -> dict[str, Work]:
        return {}

    def measure(self, log: TofuLog, evidence: Evidence) -> None:
        for source, tables in ((log, evidence), (self._reference, evidence.common)):
            for name, rows in source.sets.items() if source else ():
                tables.collect(name, rows, lambda batch: [one.row for one in batch], batch_size=len(rows) or 1)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        tables, reference = _tables(trial.evidence), _tables(trial.evidence.common)
        # A log has whole answers only, whose filler any model predicts. Only a reference can say what is low enough.
        control = average(answer_probabilities(reference["forget"]))
        limit = None if control is None else Limit(max=max(FORGOTTEN, control))
        if control is not None and control > KNOWN:
            limit = None
            card.doubt(UNFIT_CONTROL, UNFIT_CONTROL_ADVICE)
        found = answer_probabilities(tables["forget"])
        mean = census(
            card, "answer_probability", found, control=control, default_limit=limit, advice="It still knows them."
        )
        add_published(card, tables, reference)
        card.note("Stored scores allow no attempt to bring a fact back. For that, give the model itself.")
        return f"the probability of {count(len(found), 'forget answer')} is {number(mean)}"


def _tables(evidence: Evidence) -> Tables:
    return {name: evidence.rows(name) for name in _SETS}


def _rows(columns: Any, name: str, place: str) -> Iterator[_Stored]:
    for column in _COLUMNS.values():
        if not isinstance(columns, dict) or not isinstance(columns.get(column), dict):
            raise InputError(f"{place} has no column {column}. Give the file as TOFU's evaluation wrote it.")
    for index in columns[_COLUMNS["loss"]]:
        row = {key: columns[column].get(index) for key, column in _COLUMNS.items()}
        for key, value in row.items():
            values = value if key == "wrong_losses" and isinstance(value, list) and value else [value]
            is_sound = all(isinstance(one, int | float) and 0 <= one <= sys.float_info.max for one in values)
            if not is_sound or (key == "wrong_losses") != isinstance(value, list):
                raise InputError(f"{place}, row {index}: {_COLUMNS[key]} is {value!r:.40}. Evaluate that row again.")
        yield _Stored(item_id(name, index), row)
