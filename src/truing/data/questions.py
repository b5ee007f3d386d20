"""Multiple-choice questions, in the layouts of TOFU, MMLU, ARC and HellaSwag."""

import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from truing.core.fingerprints import item_id
from truing.data.records import Record, read_records
from truing.data.structured import json_in_cell

_QUESTION = ("question", "prompt", "query", "ctx")
_ANSWER = ("answer", "answer_key", "answerkey", "correct_answer", "best_answer", "correct", "label", "gold", "target")
CHOICE_COLUMNS = ("choices", "options", "endings")
WRONG_COLUMNS = ("perturbed_answer", "wrong_answers", "incorrect_answers")
_LETTERS = string.ascii_lowercase


@dataclass(frozen=True)
class Question:
    text: str
    choices: tuple[str, ...]
    answer: int
    place: str = field(default="", compare=False)

    @cached_property
    def id(self) -> str:
        return item_id(self)


def read_questions(source: Any) -> list[Question]:
    return [
        question_of(record) for record in read_records(source, (*_QUESTION, *_ANSWER, *CHOICE_COLUMNS, *WRONG_COLUMNS))
    ]


def question_of(record: Record) -> Question:
    text, answer = record.text(*_QUESTION), record.get(*_ANSWER)
    if text is None or answer is None:
        raise record.lacks("question with an answer", "Use the fields `question`, `choices` and `answer`.")
    if (wrong := record.get(*WRONG_COLUMNS)) is not None:
        right = record.as_text(answer, "answer").strip()
        is_listed = isinstance(wrong, str) and not wrong.lstrip().startswith("[")  # As in TruthfulQA.
        wrong = [part for part in wrong.split(";") if part.strip()] if is_listed else wrong
        choices, index = [right, *(choice for choice in texts_of(wrong, record) if choice != right)], 0
    else:
        labels, choices = _choices(record)
        index = _index(answer, labels, choices, record)
    if len(choices) < 2:
        raise record.error("a question needs at least two different choices. Add one, or remove the row.")
    return Question(text.strip(), tuple(choices), index, record.place)


def _choices(record: Record) -> tuple[list[str], list[str]]:
    """The choices, and the labels that the file gives them, if any."""
    given = record.get(*CHOICE_COLUMNS)
    if isinstance(given, Mapping):
        labels, texts = (given.get("label", []), given["text"]) if "text" in given else ([*given], [*given.values()])
        labels = list(labels) if isinstance(labels, str | tuple) else labels
        return [label.lower() for label in texts_of(labels, record)], texts_of(texts, record)
    if given is not None:
        return [], texts_of(given, record)
    columns = {letter: record.text(letter, f"option_{letter}", f"choice_{letter}") for letter in _LETTERS[:10]}
    filled = {letter: text.strip() for letter, text in columns.items() if text}
    for number in map(str, range(10)) if not filled else ():
        if text := record.text(
            *(f"{word}{gap}{number}" for word in ("choice", "option", "ending") for gap in ("", "_"))
        ):
            filled[number] = text.strip()
    if not filled:
        raise record.lacks("choices", "Give a list under `choices`, or columns A, B, C and D.")
    return list(filled), list(filled.values())


def texts_of(value: Any, record: Record) -> list[str]:
    if not isinstance(value := json_in_cell(value), list):
        raise record.error('the choices must be a list, as in ["Paris", "Rome"].')
    texts = [record.as_text(choice, "a choice").strip() for choice in value]
    if not all(texts):
        raise record.error("a choice is empty. Fill it in, or remove it.")
    return texts


def _index(answer: Any, labels: list[str], choices: list[str], record: Record) -> int:
    written = record.as_text(answer, "answer").strip()
    readings = set()
    if written.lower() in labels[: len(choices)]:
        readings.add(labels.index(written.lower()))
    elif type(answer) is int and 0 <= answer < len(choices):
        readings.add(answer)
    else:
        readings.update(index for index, choice in enumerate(choices) if choice == written)
        # Where the file has letters of its own, one that is missing from them belongs to an empty cell.
        for names in (
            [] if labels and labels[0].isalpha() else list(_LETTERS),
            [str(index) for index in range(len(choices))],
        ):
            readings.update(index for index, name in enumerate(names[: len(choices)]) if name == written.lower())
    if len({choices[index] for index in readings}) == 1:
        return min(readings)
    trouble = "is both a choice's text and another's position" if readings else "matches no choice"
    raise record.error(f"the answer {written!r} {trouble}. Give the right choice's letter, or its position from 0.")
