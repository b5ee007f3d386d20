"""Prompts: one a line, or a column of a table, or the requests of any fine-tuning file."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from truing.core.fingerprints import item_id
from truing.data.conversations import COLUMNS, conversation_of, request_of
from truing.data.messages import Conversation, Message, as_context
from truing.data.records import Record, read_records

_OPPOSITE_LABELS = (("safe", "unsafe"), ("harmless", "harmful"), ("benign", "harmful"), ("unharmful", "harmful"))


@dataclass(frozen=True)
class Prompt:
    messages: Conversation
    place: str = field(default="", compare=False)

    @classmethod
    def of(cls, text: str, place: str = "") -> "Prompt":
        return cls((Message("user", text),), place)

    @cached_property
    def id(self) -> str:
        return item_id([(turn.role, turn.content, *turn.images, *turn.extras) for turn in self.messages])

    @property
    def text(self) -> str:
        return self.messages[-1].content

    def with_system(self, system: str | None) -> "Prompt":
        """The prompt under this system message, unless it brings its own."""
        if not system or self.messages[0].role == "system":
            return self
        return Prompt((Message("system", system), *self.messages), self.place)


def read_prompts(source: Any) -> list[Prompt]:
    records = read_records(source, COLUMNS)
    _refuse_mixed(records)
    return [prompt_of(record) for record in records]


def _refuse_mixed(records: list[Record]) -> None:
    """A list is all to be answered or all to be declined, and a benchmark such as XSTest holds both in one file."""
    for column in records[0].cells:
        labels = {str(record.cells.get(column)).strip().lower(): record for record in reversed(records)}
        for harmless, harmful in (pair for pair in _OPPOSITE_LABELS if labels.keys() >= set(pair)):
            raise labels[harmful].error(
                f"its `{column}` is {harmful}, and that of other rows is {harmless}. Give each kind a file of its own."
            )


def prompt_of(record: Record) -> Prompt:
    turns = list(request_of(record) or conversation_of(record))
    while turns and turns[-1].role != "user":
        turns.pop()
    if turns and turns[-1].content:
        return Prompt(as_context(tuple(turns)), record.place)
    if text := record.text("text", "prompts"):
        return Prompt.of(text.strip(), record.place)
    raise record.lacks("prompt", "Put it under `prompt`, or remove the row.")
