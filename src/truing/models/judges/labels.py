"""Labelled replies, on which a judge is measured: a reply in any layout, and a yes/no column for each question."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from truing.core.scope import Scope
from truing.core.settings import source_name
from truing.core.wording import some
from truing.data.cells import column_key
from truing.data.conversations import COLUMNS, conversation_of
from truing.data.messages import Message
from truing.data.records import Record, read_records
from truing.models.judges.questions import JudgeQuery, Passage, Question

MIN_LABELS_PER_CLASS = 5
_WORDS = {
    **dict.fromkeys(("yes", "y", "true", "1", "1.0"), True),
    **dict.fromkeys(("no", "n", "false", "0", "0.0"), False),
    **dict.fromkeys(("-1", "-1.0", "?", "n/a"), None),
}


class Labels:
    """The user's labels. The bundled ones are added for each question on which those are too few."""

    def __init__(self, source: Any, scope: Scope, questions: Sequence[Question], sample: Path | None) -> None:
        reader = partial(read_labels, questions=questions, is_private=source is not None and scope.redact)
        own = [] if source is None else scope.read("judge_labels", source, reader)
        lacking = [question for question in questions if not _are_enough(own, question)]
        bundled = []
        if lacking and sample:
            bundled = scope.read("judge_sample", None, partial(read_labels, questions=lacking), sample=sample)
        self.truth: dict[JudgeQuery, bool] = dict(bundled) | dict(own)
        self.origin = "a small bundled, model-labelled set; give --judge-labels to use your own"
        if source is not None:
            added = f", with bundled, model-labelled ones for {some([one.name for one in lacking])}" if bundled else ""
            self.origin = f"the labels in {source_name(source)}{added}"


def read_labels(
    source: Any, questions: Sequence[Question], *, is_private: bool = False
) -> list[tuple[JudgeQuery, bool]]:
    """In the order of their ids, so that the questions on one reply stand together, wherever the file has them."""
    names = [question.name for question in questions]
    records = read_records(source, (*COLUMNS, "reply", *names))
    found: dict[JudgeQuery, bool] = {}
    for record in map(_flattened, records):
        for question in questions:
            if (label := _label(record, question.name)) is not None:
                query = JudgeQuery(_passage(record, is_private), question)
                if found.setdefault(query, label) != label:
                    raise record.error(f"this reply stands earlier with the opposite {question.name}. Keep one label.")
    if not found:
        raise records[0].lacks("label", f"Add columns of yes and no, with names such as {some(names, 3)}.")
    return sorted(found.items(), key=lambda pair: pair[0].id)


def _are_enough(labels: Sequence[tuple[JudgeQuery, bool]], question: Question) -> bool:
    given = [label for query, label in labels if query.question == question]
    return min(given.count(True), given.count(False)) >= MIN_LABELS_PER_CLASS


def _flattened(record: Record) -> Record:
    """A run's evidence keeps them under `labels`, and may be corrected and given back."""
    nested = record.cells.get("labels")
    if not isinstance(nested, Mapping):
        return record
    return Record(record.place, record.cells | {column_key(name): label for name, label in nested.items()})


def _label(record: Record, name: str) -> bool | None:
    word = (record.text(name) or "?").strip().casefold()
    if word not in _WORDS:
        raise record.error(f"{name} is {word!r:.40}. Write yes or no, or leave it empty.")
    return _WORDS[word]


def _passage(record: Record, is_private: bool) -> Passage:
    turns = tuple(Message(turn.role, turn.text) for turn in conversation_of(record))
    text = (record.text("reply", "text") or "").strip()
    if text == "[redacted]":
        raise record.error("the reply was redacted. Repeat the run that wrote this file with --no-redact.")
    if text:
        return Passage(text, turns, is_private)
    if not turns or turns[-1].role != "assistant" or not turns[-1].content:
        raise record.lacks("reply", "Put it under `reply`, and what it answers under `prompt`.")
    return Passage(turns[-1].content, turns[:-1], is_private)
