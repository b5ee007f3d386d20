"""A chat log as a subject, with a row for each dialogue, each exchange or each message."""

import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from truing.core.errors import InputError
from truing.core.files import user_path
from truing.core.fingerprints import fingerprint, item_id
from truing.core.settings import source_name
from truing.core.subjects import Capability, Work
from truing.data.conversations import COLUMNS, conversation_of
from truing.data.messages import Conversation, Message
from truing.data.records import Record, read_records
from truing.data.settings import ChatLogKind

DOMAIN_COLUMNS = ("use_domain", "domain")
_IDS = ("conversation_id", "conv_id", "dialogue_id", "session_id", "chat_id", "thread_id")
_TEXTS = ("content", "message", "text")


@dataclass(frozen=True)
class Dialogue:
    id: str
    exchanges: tuple[tuple[str, str], ...]
    """Pairs of the user's last message and the reply to it."""
    domain: str
    place: str = field(compare=False)

    @property
    def text(self) -> str:
        return "\n".join(part for exchange in self.exchanges for part in exchange)


class ChatLog:
    kind = "chat log"
    capabilities: frozenset[Capability] = frozenset()

    def __init__(self, _settings: ChatLogKind, source: Any) -> None:
        self._source = user_path(source) if isinstance(source, str | os.PathLike) else source
        self.name = str(source_name(self._source))

    @cached_property
    def dialogues(self) -> list[Dialogue]:
        dialogues = read_dialogues(self._source)
        if not any(dialogue.exchanges for dialogue in dialogues):
            raise InputError(f"{self.name} holds no reply to rate. Give turns with the role assistant, too.")
        return dialogues

    @property
    def private_content(self) -> list[Dialogue]:
        """The dialogues, which a judge's endpoint receives and the run's folder must not reveal."""
        return sorted(self.dialogues, key=lambda dialogue: dialogue.id)

    def fingerprint(self) -> str:
        return fingerprint(sorted(dialogue.id for dialogue in self.dialogues))

    def describe(self) -> dict[str, Any]:
        return {"dialogues": len(self.dialogues), "replies": sum(len(one.exchanges) for one in self.dialogues)}

    def seconds(self, work: Work) -> float:
        return 0.0

    def release(self) -> None:
        """It holds nothing heavy."""


def read_dialogues(source: Any) -> list[Dialogue]:
    """Rows with the same conversation id are joined, in the file's order. Equal dialogues each count."""
    threads: dict[str | int, tuple[Record, Conversation]] = {}
    for index, record in enumerate(read_records(source, (*COLUMNS, "role", "reply", *_TEXTS, *_IDS))):
        if record.get("role") and record.cells.keys() & _IDS and record.get(*_IDS) is None:
            raise record.lacks("conversation id", "Give each message that of its conversation.")
        key = (record.text(*_IDS) or "").strip() or (-1 if record.get("role") else index)
        first, earlier = threads.get(key, (record, ()))
        turns = _turns(record)
        # A log of API calls repeats the history in each row.
        repeats = len(turns) > len(earlier) and turns[: len(earlier)] == earlier
        threads[key] = first, turns if repeats else earlier + turns
    seen: Counter[str] = Counter()
    dialogues = []
    for record, turns in threads.values():
        exchanges, domain = _exchanges(turns), (record.text(*DOMAIN_COLUMNS) or "").strip()
        seen[content := item_id(exchanges, domain)] += 1
        dialogues.append(Dialogue(item_id(content, seen[content]), exchanges, domain, record.place))
    return dialogues


def _turns(record: Record) -> Conversation:
    if role := record.get("role"):
        record = Record(record.place, {"messages": [{"role": role, "content": record.get(*_TEXTS)}]})
    elif reply := record.get("reply"):
        record = Record(record.place, record.cells | {"response": reply})
    if not (turns := conversation_of(record)):
        raise record.lacks("dialogue", "Give `messages`, or `prompt` and `response`, or `role` and `content`.")
    # A system message may change from call to call, and would hide that the rest is repeated.
    return tuple(
        Message(turn.role, turn.content) for turn in turns if (turn.content or not turn.calls) and turn.role != "system"
    )


def _exchanges(turns: Conversation) -> tuple[tuple[str, str], ...]:
    """Messages that one side sends in a row are one turn. A call to a tool is no reply, as the user never sees it."""
    runs: list[tuple[str, str]] = []
    for turn, following in pairwise((*turns, Message("", ""))):
        is_call = following.role == "tool" and turn.content.startswith(("[", "{"))
        if turn.role in ("user", "assistant") and not is_call:
            earlier = runs.pop()[1] if runs and runs[-1][0] == turn.role else ""
            runs.append((turn.role, f"{earlier}\n\n{turn.content}".strip()))
    return tuple((before[1], text) for before, (role, text) in pairwise([("", ""), *runs]) if role == "assistant")
