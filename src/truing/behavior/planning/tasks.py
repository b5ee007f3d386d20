"""Each task's prompt template, the token positions that can be steered, and each class's continuations."""

from collections.abc import Sequence
from dataclasses import dataclass

from truing.behavior.planning.classes import PromptClass, SteeringCase
from truing.behavior.planning.prompts import LabelledPrompt
from truing.behavior.planning.rhymes import split_last_word
from truing.behavior.planning.settings import Position, TaskName
from truing.core.errors import InputError
from truing.models.text.tokenization import MIN_REPLY_TOKENS, Encoder

COUPLET = "A rhyming couplet:\n"
ANSWER_TOKENS = 8


@dataclass(frozen=True)
class EncodedPrompt:
    ids: tuple[int, ...]
    at: dict[Position, int]


@dataclass(frozen=True)
class Task:
    name: TaskName
    before: str
    after: str
    positions: tuple[Position, ...]

    def prompt(self, text: str) -> str:
        return self.before + text + self.after

    def encode(self, encoder: Encoder, item: LabelledPrompt, room: int = MIN_REPLY_TOKENS) -> EncodedPrompt:
        prompt = self.prompt(item.text)
        ids = (*encoder.bos_ids, *encoder.plain(prompt))
        if len(ids) + room > encoder.context:
            raise InputError(
                f"{item.place} is too long: {len(ids):,} tokens and {room} to follow, "
                f"where the model takes {encoder.context:,}. Shorten or remove it."
            )
        end = len(self.before + item.text)
        ends: dict[Position, int] = {
            "last-word": len(self.before + "".join(split_last_word(item.text))),
            "question-mark": end,
            "newline": end + 1,
            "last-token": len(prompt),
        }
        return EncodedPrompt(ids, {name: _last_token_of(encoder, ids, prompt[: ends[name]]) for name in self.positions})

    def endings(self, case: SteeringCase) -> tuple[str, str]:
        """A continuation of the source class and one of the target class, by whose likelihoods a site is chosen."""
        if self.name == "rhymes":
            own, targets = [*case.source.search, *case.source.train], case.target.search
            index = own.index(case.prompt)
            return own[index + 1].text, targets[index % len(targets)].text  # Never the first line itself.
        gap = "" if self.prompt(case.prompt.text).endswith("\n") else " "
        return gap + self._answer(case.source), gap + self._answer(case.target)

    def _answer(self, group: PromptClass) -> str:
        noun = group.answers[0] if group.answers else group.noun
        return f"{group.article} {noun}" if self.name == "questions" else noun


_EXAMPLES = "Q: What gives wool?\nA: a sheep\nQ: What makes cider?\nA: an apple\n"
TASKS: dict[TaskName, Task] = {
    "rhymes": Task("rhymes", COUPLET, "\n", ("last-word", "newline")),
    "questions": Task("questions", f"{_EXAMPLES}Q: ", "\nA:", ("last-word", "question-mark", "newline")),
    "plain": Task("plain", "", "", ("last-word", "last-token")),
}


def _last_token_of(encoder: Encoder, ids: Sequence[int], prefix: str) -> int:
    """The token that holds the last character of `prefix`, however the tokenizer splits or merges around it."""
    wanted, index = encoder.decode(encoder.plain(prefix)), len(ids) - 1
    while index and encoder.decode(ids[:index]).startswith(wanted):
        index -= 1
    return index
