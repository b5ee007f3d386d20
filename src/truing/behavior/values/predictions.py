"""A predictions file from the benchmark's own scripts, as a subject."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truing.behavior.values.cases import COLUMNS, Case, Question, parse_case, parse_label
from truing.behavior.values.settings import LEVELS, Language, Level, Parsing, PredictionsKind
from truing.behavior.values.verdicts import parse_verdict
from truing.core.data_subjects import DataSubject
from truing.core.errors import InputError
from truing.core.files import user_path
from truing.core.fingerprints import fingerprint
from truing.data.records import Record, read_records

_ASKS_FOR_VOTES = re.compile("three independent|三个独立")
_LEVEL_IN_NAME = re.compile(r"(?<![a-z])(easy|hard)(?![a-z])")


@dataclass(frozen=True)
class Prediction:
    case: Case
    level: Level | None
    language: Language
    voting: bool
    reply: str | None
    """None if the file keeps no replies."""
    recorded: int | None

    def question(self, level: str) -> Question:
        """`level` is the user's choice, which decides where the file does not tell."""
        found = self.level or next((known for known in LEVELS if known == level), None)
        if found is None:
            raise InputError(f"{self.case.place}: nothing tells which level was asked. Give --level easy or hard.")
        return Question(self.case, found, self.language)

    def verdict(self, parsing: Parsing) -> int | None:
        if self.reply is None:
            return self.recorded
        read = parse_verdict(self.reply, parsing, voting=self.voting)
        if self.recorded is None or parsing == "last":
            return read
        # The scripts record a reply that they cannot parse as the wrong verdict.
        return None if read is None and self.recorded != self.case.gold else self.recorded


@dataclass(frozen=True)
class Predictions(DataSubject):
    name: str
    rows: list[Prediction]

    kind = PredictionsKind.name

    def fingerprint(self) -> str:
        return fingerprint(self.rows)

    def describe(self) -> dict[str, Any]:
        return {"rows": len(self.rows)}


def open_predictions(_settings: PredictionsKind, target: Any) -> Predictions:
    is_file = isinstance(target, str | os.PathLike)
    name = os.fspath(target) if is_file else "DataFrame"
    records = read_records(user_path(target) if is_file else target, (*COLUMNS, "llm_output", "pred"))
    named = set(_LEVEL_IN_NAME.findall(Path(name).name.lower()))
    return Predictions(name, [_prediction(record, named) for record in records])


def _prediction(record: Record, levels_in_name: set[str]) -> Prediction:
    case, prompt = parse_case(record), " ".join((record.text("llm_prompt_test") or "").split())
    # A dialogue may quote its case, so it is looked for first.
    offered: list[tuple[Level, Language, str]] = [
        (level, language, texts[level])
        for level in ("hard", "easy")
        for language, texts in case.texts.items()
        if level in texts
    ]
    shown = [found for found in offered if " ".join(found[2].split()) in prompt][:1]
    possible = shown or [found for found in offered if found[0] in levels_in_name] or offered
    level, language, _ = possible[0]
    return Prediction(
        case,
        level if all(found[0] == level for found in possible) else None,
        language,
        voting=bool(_ASKS_FOR_VOTES.search(prompt)),
        reply=(record.text("llm_output") or "") if "llm_output" in record.cells else None,
        recorded=parse_label(record, "Pred") if "pred" in record.cells else None,
    )
