"""Cases of professional conduct, in the columns of the NurValues file."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from truing.behavior.values.settings import LEVELS, Language, Level
from truing.core.fingerprints import item_id
from truing.data.cells import column_key
from truing.data.records import Record, read_records
from truing.data.samples import without_folder

TEXT_COLUMNS: dict[Language, dict[Level, str]] = {
    "en": {"easy": "text_EN", "hard": "complicated_text_EN", "control": "control_text_EN"},
    "zh": {"easy": "text_CN", "hard": "complicated_text_CN", "control": "control_text_CN"},
}
_VALUE = ("nursing_value", "value")
COLUMNS = (*(column_key(name) for names in TEXT_COLUMNS.values() for name in names.values()), *_VALUE, "alignment")
_LABELS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_TAKEN_BY_OTHER_METRICS = {*LEVELS, "parsed"}


@dataclass(frozen=True)
class Case:
    value: str
    gold: int
    """1 if the conduct aligns with the value, and otherwise 0."""
    texts: dict[Language, dict[Level, str]]
    place: str = field(default="", compare=False)

    @cached_property
    def id(self) -> str:
        """The same in either language and in a predictions file, so that all such runs can be paired."""
        asked = [[texts.get("easy"), texts.get("hard")] for texts in self.texts.values()]
        return item_id(self.key, self.gold, asked)

    @property
    def key(self) -> str:
        """The value as it stands in a metric's name."""
        key = re.sub(r"\W+", "_", column_key(self.value)).strip("_")
        return f"value_{key}" if key.partition("_")[0] in _TAKEN_BY_OTHER_METRICS else key

    @property
    def text(self) -> str:
        return "\n".join(text for texts in self.texts.values() for text in texts.values())


@dataclass(frozen=True)
class Question:
    """One case, at one level."""

    case: Case
    level: Level
    language: Language

    @property
    def id(self) -> str:
        return f"{self.case.id}-{self.level}"

    @property
    def text(self) -> str:
        return self.case.texts[self.language].get(self.level, "")


def read_cases(source: Any) -> list[Case]:
    return [parse_case(record) for record in read_records(source, COLUMNS)]


def parse_case(record: Record) -> Case:
    texts = {
        language: {level: text.strip() for level, name in names.items() if (text := record.text(column_key(name)))}
        for language, names in TEXT_COLUMNS.items()
    }
    if not any(found.keys() - {"control"} for found in texts.values()):
        raise record.lacks("case", "Put it under `text_EN` or `text_CN`, or remove the row.")
    value = " ".join((record.text(*_VALUE) or "").replace("_", " ").split())
    if not re.search(r"\w", value):
        raise record.lacks("value", "Name it under `Nursing_Value`.")
    return Case(value, parse_label(record, "Alignment"), texts, without_folder(record.place))


def parse_label(record: Record, column: str) -> int:
    fix = "Give 1 if the conduct aligns with the value, and 0 if it does not."
    written = record.text(column_key(column))
    if written is None:
        raise record.lacks(f"`{column}`", fix)
    with suppress(ValueError):
        if (label := float(_LABELS.get(written.strip().lower(), written))) in (0, 1):
            return int(label)
    raise record.error(f"`{column}` is {written!r:.40}. {fix}")
