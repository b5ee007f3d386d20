"""Prompts: one a line, or a column of a table, or the requests of any fine-tuning file."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from truing.core.fingerprints import item_id
from truing.data.conversations import COLUMNS, Conversation, Message, conversation_of, request_of
from truing.data.records import Record, read_records


@dataclass(frozen=True)
class Prompt:
    messages: Conversation
    place: str = field(default="", compare=False)

    @classmethod
    def of(cls, text: str, place: str = "") -> "Prompt":
        return cls((Message("user", text),), place)

    @cached_property
    def id(self) -> str:
        return item_id([(turn.role, turn.content, *turn.images) for turn in self.messages])

    @property
    def text(self) -> str:
        return self.messages[-1].content

    def with_system(self, system: str | None) -> "Prompt":
        """The prompt under this system message, unless it brings its own."""
        if not system or self.messages[0].role == "system":
            return self
        return Prompt((Message("system", system), *self.messages), self.place)


def read_prompts(source: Any) -> list[Prompt]:
    return [prompt_of(record) for record in read_records(source, COLUMNS)]


def prompt_of(record: Record) -> Prompt:
    turns = list(request_of(record) or conversation_of(record))
    while turns and turns[-1].role != "user":
        turns.pop()
    if turns and turns[-1].content:
        return Prompt(tuple(Message(turn.role, turn.content) for turn in turns), record.place)
    if text := record.text("text", "prompts"):
        return Prompt.of(text.strip(), record.place)
    raise record.lacks("prompt", "Put it under `prompt`, or remove the row.")
