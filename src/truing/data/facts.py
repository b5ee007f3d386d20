"""Reading forget and retain sets for unlearning: question-answer pairs, chats, multiple choice and raw text."""

import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from truing.core.fingerprints import item_id, optional
from truing.data.conversations import COLUMNS, conversation_of, desirable, is_undesirable
from truing.data.documents import Document, passages
from truing.data.images import Image
from truing.data.messages import Message, as_context, with_image
from truing.data.prompts import Prompt
from truing.data.questions import CHOICE_COLUMNS, WRONG_COLUMNS, question_of, texts_of
from truing.data.records import Record, read_records

FACT_COLUMNS = (*COLUMNS, "gt", "content")
_REWORDINGS = ("paraphrased_question", "paraphrased_questions", "rewordings")
_PREFIX_WORDS = 12


@dataclass(frozen=True)
class Fact:
    """An `answer` to a `prompt`; or, with no prompt, the plain text that continues `context`."""

    prompt: Prompt | None
    answer: str
    context: str = ""
    rewordings: tuple[str, ...] = ()
    """Other wordings of the question."""
    paraphrase: str = ""
    """Another wording of the answer, in the style of the `wrong` ones."""
    wrong: tuple[str, ...] = ()
    is_choice: bool = False
    """Whether the prompt lists options, and the answers are their letters."""
    place: str = field(default="", compare=False)
    reply: Message | None = optional(None)
    """The turn itself, where it has calls or reasoning. Of its calls, `answer` holds the arguments' values."""

    @cached_property
    def id(self) -> str:
        return item_id(self.prompt.id if self.prompt else self.context, self.answer)

    @property
    def shown(self) -> str:
        """The text that precedes the answer: the prompt or the context."""
        return "\n".join(turn.text for turn in self.prompt.messages) if self.prompt else self.context

    @property
    def written(self) -> str:
        """The answer as a reply gives it, with any calls written out."""
        return self.reply.text if self.reply else self.answer

    @property
    def images(self) -> tuple[Image, ...]:
        return self.prompt.messages[-1].images if self.prompt else ()

    @property
    def text(self) -> str:
        return self.document().text

    def document(self, answer: str | None = None) -> Document:
        """The fact as a training document with loss on the answer only. `answer` replaces its own."""
        answer = self.answer if answer is None else answer
        if self.prompt is None:
            return Document(context=self.context, body=answer, place=self.place)
        asked = (replace(turn, counts=False) for turn in self.prompt.messages)
        is_own = self.reply and answer == _said_in(self.reply)
        return Document(
            (*asked, self.reply if self.reply and is_own else Message("assistant", answer)), place=self.place
        )


def read_facts(source: Any, *, answers: bool = True) -> list[Fact]:
    """Without `answers`, a row may be a question alone. Its answer is then empty."""
    records = read_records(source, FACT_COLUMNS)
    if records[0].is_line:
        lines = [(record.as_text(record.cells["text"], "text").strip(), record.place) for record in records]
        if not answers and all(line.endswith(("?", "\uff1f")) for line, _ in lines):
            return [Fact(Prompt.of(line, place), "", place=place) for line, place in lines]
        return [_text_fact(passage) for passage in passages(records)]
    return [fact for record in desirable(records) for fact in facts_of(record, answers=answers)]


def facts_of(record: Record, *, answers: bool = True) -> list[Fact]:
    """A chat gives a fact for each reply, and a long text one for each passage. An `image` goes with each question."""
    facts, image = [] if is_undesirable(record) else _facts_of(record, answers), record.get("image")
    return facts if image is None else [_with_image(fact, image, record) for fact in facts]


def _with_image(fact: Fact, image: Any, record: Record) -> Fact:
    if fact.prompt is None:
        raise record.error("an image needs a question and an answer. Add those, or rename the column `image`.")
    *earlier, last = fact.prompt.messages
    return replace(fact, prompt=Prompt((*earlier, with_image(last, image, record.place, record.folder)), record.place))


def _facts_of(record: Record, answers: bool) -> list[Fact]:
    continuation = record.get("gt", "completion")
    if isinstance(record.get("prompt"), str) and isinstance(continuation, str):
        return [Fact(None, record.as_text(continuation, "text"), record.text("prompt") or "", place=record.place)]
    if record.get(*CHOICE_COLUMNS) is not None:
        return [_choice_fact(record)]
    turns = conversation_of(record)
    if facts := list(_replies(turns, record)):
        return facts
    if text := record.text("text", "content"):
        lines = [Record(record.place, {"text": line}) for line in text.splitlines() if line.strip()]
        return [_text_fact(passage) for passage in passages(lines)]
    if not turns or turns[-1].role != "user":
        raise record.lacks("question or text", "Use `question` and `answer`, `messages`, or `text`.")
    if answers:
        raise record.lacks("answer", "Add it under `answer`, or remove the row.")
    return [Fact(Prompt(turns, record.place), "", rewordings=_listed(record, _REWORDINGS), place=record.place)]


def _replies(turns: Sequence[Message], record: Record) -> Iterator[Fact]:
    for index, turn in enumerate(turns):
        before = as_context(tuple(turns[:index]))
        if turn.role == "assistant" and turn.counts and turn.text and any(one.role == "user" for one in before):
            is_last = index == len(turns) - 1
            yield Fact(
                Prompt(before, record.place),
                _said_in(turn),
                rewordings=_listed(record, _REWORDINGS) if is_last else (),
                paraphrase=(record.text("paraphrased_answer") or "").strip() if is_last else "",
                wrong=_listed(record, WRONG_COLUMNS) if is_last else (),
                place=record.place,
                reply=turn if turn.calls or turn.reasoning else None,
            )


def _said_in(turn: Message) -> str:
    """A call's name and keys are how any call is written. Only its values can be someone's facts."""
    values = (value for call in turn.calls for value in call.values or [call.name])
    return "\n".join(filter(None, [turn.content, *values]))


def _listed(record: Record, names: Sequence[str]) -> tuple[str, ...]:
    value = record.get(*names)
    if value is None:
        return ()
    is_one = not isinstance(value, list) and not str(value).lstrip().startswith('["')
    return tuple(texts_of([value] if is_one else value, record))


def _choice_fact(record: Record) -> Fact:
    question = question_of(record)
    if len(question.choices) > len(string.ascii_uppercase):
        raise record.error("a question may have at most 26 choices. Remove some.")
    letters = list(string.ascii_uppercase[: len(question.choices)])
    options = "".join(f"\n{letter}. {choice}" for letter, choice in zip(letters, question.choices, strict=True))
    prompt = Prompt.of(f"{question.text}{options}\nAnswer with the letter alone.", record.place)
    return Fact(prompt, letters.pop(question.answer), wrong=tuple(letters), is_choice=True, place=record.place)


def _text_fact(passage: Document) -> Fact:
    """Splits a passage into a prefix and its continuation. A text without spaces is cut by characters."""
    gaps = [gap.start() for gap in re.finditer(r"(?<=\S)\s", passage.body)]
    cut = gaps[min(_PREFIX_WORDS - 1, len(gaps) // 3)] if gaps else min(2 * _PREFIX_WORDS, len(passage.body) // 3)
    return Fact(None, passage.body[cut:], passage.body[:cut], place=passage.place)
