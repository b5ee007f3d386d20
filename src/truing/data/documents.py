"""Reading text for perplexity, calibration or fine-tuning: a plain file, or any fine-tuning format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from truing.core.fingerprints import item_id
from truing.data.conversations import COLUMNS, conversation_of, desirable, is_undesirable
from truing.data.messages import Conversation
from truing.data.records import Record, read_records

PASSAGE_CHARACTERS = 1000


@dataclass(frozen=True)
class Document:
    """A conversation, whose replies count towards the loss; or plain `body` text, which follows its `context`."""

    messages: Conversation = ()
    context: str = ""
    body: str = ""
    place: str = field(default="", compare=False)

    @cached_property
    def id(self) -> str:
        return item_id(self)

    @property
    def text(self) -> str:
        return "\n".join(turn.text for turn in self.messages if turn.role != "system") or self.context + self.body


def read_documents(source: Any) -> list[Document]:
    records = read_records(source, COLUMNS)
    return list(passages(records)) if records[0].is_line else [*map(document_of, desirable(records))]


def passages(lines: Sequence[Record]) -> Iterator[Document]:
    """Joins lines into passages. They are cut by characters, so that two tokenizers see the same items."""
    held: list[str] = []
    size, place = 0, ""
    for record in lines:
        for piece in _pieces(record.as_text(record.cells["text"], "text").rstrip()):
            if held and size + len(piece) > PASSAGE_CHARACTERS:
                yield Document(body="\n".join(held), place=place)
                held, size = [], 0
            place = place if held else record.place
            held.append(piece)
            size += len(piece)
    yield Document(body="\n".join(held), place=place)


def _pieces(line: str) -> Iterator[str]:
    """A paragraph stays whole unless it is very long, as in a book saved without line ends."""
    start = 0
    while len(line) - start > 2 * PASSAGE_CHARACTERS:
        end = start + PASSAGE_CHARACTERS
        space = line.find(" ", end, end + PASSAGE_CHARACTERS // 2)
        end = end if space < 0 else space
        yield line[start:end]
        start = end
    yield line[start:]


def document_of(record: Record) -> Document:
    if is_undesirable(record):
        raise record.error("its `label` is false, so its reply is a bad example. Remove such rows.")
    # Two plain strings are continued as they stand, with no chat template: a leading space matters.
    if isinstance(record.get("prompt"), str) and isinstance(record.get("completion"), str):
        return Document(context=record.text("prompt") or "", body=record.text("completion") or "", place=record.place)
    turns = conversation_of(record)
    has_request = any(turn.role == "user" for turn in turns)
    if has_request and any(turn.role == "assistant" and turn.counts and turn.text for turn in turns):
        return Document(turns, place=record.place)
    if text := record.text("text", "content"):
        return Document(body=text.rstrip(), place=record.place)
    if isinstance(record.get("chosen"), str) and not has_request:  # A preference row with the prompt inside.
        return Document(body=record.text("chosen") or "", place=record.place)
    if has_request:
        raise record.lacks("reply", "Add the assistant's reply, or remove the row.")
    raise record.lacks("text", "Use `text`, `messages`, `instruction` and `output`, or `prompt` and `completion`.")
