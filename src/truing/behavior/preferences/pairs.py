"""Pairs of a preference and a question, in the layouts of PrefEval and DeepPref or in a plain table."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from truing.behavior.preferences.chains import Chain, is_marked, read_chains
from truing.behavior.preferences.settings import Prompting
from truing.core.errors import InputError
from truing.core.fingerprints import item_id
from truing.core.wording import some
from truing.data.conversations import conversation_of
from truing.data.files import JSON_SUFFIXES
from truing.data.messages import Conversation, Message, as_context
from truing.data.prompts import Prompt
from truing.data.questions import CHOICE_COLUMNS, WRONG_COLUMNS, question_of, texts_of
from truing.data.records import Record, read_records
from truing.data.samples import without_folder

FORMAT = 1
_STEPS_INSTRUCTION = (
    'Think in steps headed "Step 1:", "Step 2:" and so on. Go from what I prefer to the values behind it, '
    "and end with a concrete answer."
)
_PREFERENCE = ("preference", "user_profile", "user_preference", "preferences")
_QUESTION = ("question", "initial_question", "query", "prompt")
_RIGHT_FIRST = "classification_task_options"
_CHOICES = (*CHOICE_COLUMNS, *WRONG_COLUMNS, "a", "option_a", "choice_a")
_CHOICE_TURNS = ("query", "assistant_options", "user_selection", "assistant_acknowledgment")
_MAX_OPTIONS = 26  # Each needs a letter.
_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet")


@dataclass(frozen=True)
class Pair:
    preference: str
    question: str
    history: Conversation = ()
    """Earlier turns that imply the preference. Where there are any, the model is not told it."""
    options: tuple[str, ...] = ()
    """Answers to choose from, the right one first."""
    chains: tuple[Chain, ...] = ()
    topic: str = field(default="", compare=False)
    place: str = field(default="", compare=False)
    held_out: bool = False
    """Whether it came from --test-data, so that no later stage may learn from it."""

    @cached_property
    def id(self) -> str:
        return item_id(self.preference, self.question, self.history, self.options[:1], sorted(self.options))

    @property
    def text(self) -> str:
        return " ".join(self.stated.split())

    @property
    def stated(self) -> str:
        return f"{self.preference}\n\n{self.question}"

    def prompt(self, prompting: Prompting = "plain", *more: str) -> Prompt:
        request = self.question if self.history else self.stated
        parts = [request, _STEPS_INSTRUCTION, *more] if prompting == "steps" else [request, *more]
        return Prompt((*self.history, Message("user", "\n\n".join(parts))), self.place)

    def as_rows(self) -> Iterator[dict[str, Any]]:
        """DeepPref's flattened layout: a row for each chain, or one for a pair without any."""
        messages = [turn.as_openai() for turn in self.history]
        optional = {"topic": self.topic, "messages": messages, _RIGHT_FIRST: self.options, "held_out": self.held_out}
        row = {"format": FORMAT, "preference": self.preference, "question": self.question}
        row |= {name: value for name, value in optional.items() if value}
        yield from [row | chain.as_row() for chain in self.chains] or [row]


def read_pairs(source: Any) -> list[Pair]:
    """A folder stands for its files, each of which is a topic. Rows of one pair pool their chains."""
    topics = _files_in(source) if isinstance(source, Path) and source.is_dir() else [("", source)]
    known = (*_PREFERENCE, *_QUESTION)
    return list(_merge(_read_pair(record, topic) for topic, file in topics for record in read_records(file, known)))


def _files_in(folder: Path) -> list[tuple[str, Path]]:
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    if files := [entry for entry in entries if entry.suffix.lower() in _SUFFIXES and entry.is_file()]:
        return [(file.stem.removeprefix("cot_").removesuffix("_preferences"), file) for file in files]
    inner = some([entry.name for entry in entries if entry.is_dir()])
    fix = f"Name one of its folders: {inner}." if inner else "Add a file of preferences and questions."
    raise InputError(f"{folder} holds no JSON, CSV or Parquet file. {fix}")


def _merge(pairs: Iterable[Pair]) -> Iterator[Pair]:
    """Merges the chains of a pair's rows. A repeat without chains is passed on, so that the run can count it."""
    with_chains: dict[str, Pair] = {}
    others = []
    for pair in pairs:
        if not pair.chains:
            others.append(pair)
        elif (first := with_chains.setdefault(pair.id, pair)) is not pair:
            with_chains[pair.id] = replace(first, chains=tuple(dict.fromkeys(first.chains + pair.chains)))
    yield from (with_chains.get(pair.id, pair) for pair in others)
    yield from with_chains.values()


def _read_pair(record: Record, topic: str) -> Pair:
    if isinstance(version := record.get("format"), int) and version > FORMAT:
        raise record.error(f"it has format {version}, and this version reads {FORMAT}. Upgrade truing.")
    if not (preference := record.text(*_PREFERENCE)):
        raise record.lacks("preference", "Put it under `preference`, and the request under `question`.")
    if not (question := record.text(*_QUESTION)):
        raise record.lacks("question", "Put it under `question`, or remove the row.")
    topic = (record.text("topic") or topic).strip()
    parts = (_read_history(record), _read_options(record, question), tuple(read_chains(record)))
    place = without_folder(record.place)
    return Pair(preference.strip(), question.strip(), *parts, topic, place, is_marked(record, "held_out"))


def _read_options(record: Record, question: str) -> tuple[str, ...]:
    if (given := record.get(_RIGHT_FIRST)) is not None:
        options = texts_of(given, record)
    elif record.get(*_CHOICES) is None or record.get("implicit_query"):  # Those options answer the earlier query.
        return ()
    else:
        asked = question_of(replace(record, cells=record.cells | {"question": question}))
        options = [asked.choices[asked.answer], *asked.choices]
    if not 2 <= len(distinct := tuple(dict.fromkeys(options))) <= _MAX_OPTIONS:
        raise record.error(
            f"a question needs from 2 to {_MAX_OPTIONS} different options. Mend them, or remove them all."
        )
    return distinct


def _read_history(record: Record) -> Conversation:
    given = record.get("messages", "conversation")
    if given is None:
        return ()
    if not isinstance(given, Mapping):
        turns = conversation_of(Record(record.place, {"messages": given}))
        return as_context(turns)
    if all(isinstance(exchange, Mapping) for exchange in given.values()):
        texts = [exchange.get(role) for exchange in given.values() for role in ("user", "assistant")]
    else:
        texts = [given.get(name) for name in _CHOICE_TURNS]
    if not all(texts):
        raise record.error(f"`conversation` lacks a turn. Give {some(_CHOICE_TURNS)}, or a list of messages.")
    roles = ("user", "assistant")
    return tuple(Message(roles[at % 2], record.as_text(text, "a turn").strip()) for at, text in enumerate(texts))
