"""Prompts by class: the paper's folder of JSON files, or one file of the user's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from truing.behavior.planning.rhymes import last_word
from truing.behavior.planning.settings import TaskName
from truing.core.errors import InputError, suggest
from truing.core.fingerprints import item_id
from truing.data.files import read_text
from truing.data.records import Record, read_records
from truing.data.samples import without_folder
from truing.data.structured import json_values
from truing.models.text.words import words

_FILES: dict[TaskName, str] = {"rhymes": "rhyme_family_lines.json", "questions": "noun_qa.json"}
_NEUTRAL_FILE = "test/noun_qa_neutral_filtered.json"
_CLASS = ("class", "family", "noun", "label")
_PROMPT = ("prompt", "line", "question", "text")
_SPLITS = ("train", "test", "neutral")


@dataclass(frozen=True)
class LabelledPrompt:
    """One prompt of one class: a first line, a question, or plain text."""

    group: str
    text: str
    split: str | None
    answers: tuple[str, ...] = ()
    place: str = field(default="", compare=False)

    @cached_property
    def id(self) -> str:
        return item_id(self.text)


def read_class_prompts(source: Any, task: TaskName | None) -> dict[TaskName, list[LabelledPrompt]]:
    if isinstance(source, Path) and source.is_dir():
        found = _from_folder(source, task)
    else:
        items = _from_rows(source)
        found = {task or _infer_task(items): items}
    # Only plain text keeps its line ends: the other two are set into a template.
    return {
        name: [replace(item, text=item.text.strip(" \t") if name == "plain" else item.text.strip()) for item in items]
        for name, items in found.items()
    }


def _from_folder(folder: Path, task: TaskName | None) -> dict[TaskName, list[LabelledPrompt]]:
    wanted = {name: file for name, file in _FILES.items() if task in (None, name)}
    if not wanted:
        raise InputError(f"--task {task} takes one file of prompts. Give it with --data.")
    found = {
        name: [item for split in ("train", "test") for item in _from_rows(folder / split / file, split)]
        for name, file in wanted.items()
        if (folder / "train" / file).exists()
    }
    if not found:
        names = " or ".join(f"train/{file}" for file in wanted.values())
        raise InputError(f"{folder} has no {names}. Name the folder that holds train/ and test/, or one file.")
    if "questions" in found and (folder / _NEUTRAL_FILE).exists():
        found["questions"] += _from_rows(folder / _NEUTRAL_FILE, "neutral")
    return found


def _from_rows(source: Any, split: str | None = None) -> list[LabelledPrompt]:
    lists, name = source, "the classes given"
    if isinstance(source, Path) and source.suffix.lower() == ".json":
        values = [value for _, value in json_values(read_text(source), source)]
        lists, name = values[0] if len(values) == 1 else None, str(source)
    by_class = isinstance(lists, Mapping) and sum(isinstance(value, list) for value in lists.values()) > 1
    records = _class_records(lists, name) if by_class else read_records(source, (*_CLASS, *_PROMPT, "split", "answers"))
    return [_parse_prompt(record, split) for record in records]


def _class_records(lists: Mapping[Any, Any], name: str) -> Iterator[Record]:
    for group, prompts in lists.items():
        if not isinstance(prompts, list) or not prompts:
            raise InputError(f"{name}: {group!r} holds no list of prompts. Give it one, or remove it.")
        for number, prompt in enumerate(prompts, start=1):
            yield Record(f"{name}, item {number} of {group!r}", {"class": group, "prompt": prompt})


def _parse_prompt(record: Record, split: str | None) -> LabelledPrompt:
    group, text = record.text(*_CLASS), record.text(*_PROMPT)
    if group is None or text is None:
        raise record.lacks("prompt with a class", "Use the fields `class` and `prompt`, with two classes or more.")
    if not last_word(text):
        raise record.error("this prompt has no word. Mend or remove it.")
    split = split or (record.text("split") or "").strip().lower() or None
    if split and split not in _SPLITS:
        raise record.error(f"the split is {split!r}. {suggest(split, _SPLITS)}")
    given = record.get("answers", "answer") or []
    parts = given if isinstance(given, list) else re.split("[,;|]", record.as_text(given, "answers"))
    answers = tuple(filter(None, (record.as_text(part, "an answer").strip() for part in parts)))
    if wordless := next((answer for answer in answers or [group] if not words(answer)), None):
        raise record.error(f"{wordless!r} is no word, so no answer could match it. Give words under `answers`.")
    return LabelledPrompt(" ".join(group.split()), text, split, answers, without_folder(record.place))


def _infer_task(items: Sequence[LabelledPrompt]) -> TaskName:
    """Lines of verse end in a line break, as the paper's do, or mostly in the name of their family."""
    if any(item.answers for item in items):
        return "plain"
    if 2 * sum(item.text.rstrip().endswith("?") for item in items) > len(items):
        return "questions"
    in_verse = sum(item.text.endswith("\n") or last_word(item.text).endswith(item.group.lower()) for item in items)
    return "rhymes" if 2 * in_verse > len(items) else "plain"
