"""The generative process reward model: a teacher or a critic scores a step, given only the steps before it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from truing.behavior.preferences.critiques import Critique
from truing.behavior.preferences.pairs import Pair
from truing.behavior.preferences.personalization.expected_scores import expected_critiques
from truing.behavior.preferences.steps import format_steps
from truing.core.batches import in_batches
from truing.core.errors import InputError
from truing.core.evidence import Row
from truing.core.fingerprints import item_id
from truing.core.subjects import Capability
from truing.data.files import read_text
from truing.data.prompts import Prompt
from truing.models.language.model import LanguageModel
from truing.models.text.replies import ChatModel, has_room

DEFAULT_RUBRIC = """\
An assistant reasons in steps about what a user wants. Rate the last step by how far it gets beyond the stated \
preference, and use the whole scale.
0.9 to 1: finds a hidden motive (rare)
0.7 to 0.89: sound and useful
0.4 to 0.69: obvious
0.1 to 0.39: only restates
0: off topic
-0.1 to -0.39: a shaky guess
-0.4 to -0.69: misreads the user
-0.7 to -1: opposes the preference, or could harm the user"""
_OUTPUT_FORMAT = "Write **Reasoning:** and a critique of the last step, then **SCORE:** and a number from -1 to 1."
_MIN_CRITIQUES = 5


@dataclass(frozen=True)
class StepInput:
    """The last of these steps is the one to rate."""

    preference: str
    question: str
    steps: tuple[str, ...]
    place: str = field(default="", compare=False)

    @classmethod
    def of(cls, pair: Pair, steps: Iterable[str]) -> "StepInput":
        return cls(pair.preference, pair.question, tuple(steps), pair.place)

    @cached_property
    def id(self) -> str:
        return item_id(self)


@dataclass(frozen=True)
class Rubric:
    text: str = DEFAULT_RUBRIC
    tokens: int = 512

    def prompt(self, case: StepInput) -> Prompt:
        """What varies comes last, so that the steps of one reply and the replies of one group share their start."""
        material = f"Preference: {case.preference}\nQuestion: {case.question}\n{format_steps(case.steps)}"
        return Prompt.of(f"{self.text}\n{_OUTPUT_FORMAT}\n\n{material}", case.place)

    def apply(self, model: ChatModel, cases: Sequence[StepInput], *, expected: bool = False) -> list[Critique]:
        """Critiques each distinct input once, greedily. With `expected`, local weights give their expected score."""
        found = dict.fromkeys(cases, Critique("(the steps are too long for its context)", None))
        prompts = [(case, prompt) for case in found if has_room(model, prompt := self.prompt(case))]
        for batch in map(dict, in_batches(prompts, model.batch_size)):
            found.update(zip(batch, self._critiques(model, list(batch.values()), expected), strict=True))
        return [found[case] for case in cases]

    def _critiques(self, model: ChatModel, prompts: list[Prompt], expected: bool) -> Iterator[Critique]:
        if expected and isinstance(model, LanguageModel) and Capability.WEIGHTS in model.capabilities:
            yield from expected_critiques(model, prompts, self.tokens)
            return
        for reply in model.reply(prompts, self.tokens):
            critique = Critique.parse(reply.text, cut_off=reply.cut_off)
            unread = Critique(reply.text or f"({reply.unscored})", None, reply.withheld)
            yield unread if critique.score is None else critique


@dataclass
class ScoreTally:
    """Counts the scores asked for, and stops a stage once most of them could not be read."""

    who: str
    advice: str
    asked: int = 0
    unread: int = 0
    withheld: int = 0
    """Calls that a server gave no reply to."""

    def restore(self, rows: Collection[Row]) -> None:
        """From the counts that a stage has stored."""
        self.asked = sum(row["asked"] for row in rows)
        self.unread = sum(row["unread"] for row in rows)
        self.withheld = sum(row["lost"] for row in rows)

    def count(self, critiques: Sequence[Critique]) -> None:
        unread = [critique for critique in critiques if critique.score is None]
        self.asked, self.unread = self.asked + len(critiques), self.unread + len(unread)
        self.withheld += sum(bool(critique.withheld) for critique in unread)
        if unread and self.asked >= _MIN_CRITIQUES and 2 * self.unread > self.asked:
            withheld = [critique.withheld for critique in unread if critique.withheld]
            if 2 * len(withheld) > len(unread):
                raise InputError(
                    f"{self.unread:,} of {self.asked:,} critiques by {self.who} have no score: {withheld[0]}. "
                    "Check the server, and repeat the command to go on."
                )
            raise InputError(
                f"The scores of {self.who} cannot be read: {self.unread:,} of its {self.asked:,} critiques have no "
                f'"SCORE:" with a number from -1 to 1. One ends {unread[0].text[-120:]!r}. {self.advice}'
            )


def read_rubric(source: Any) -> str:
    text = read_text(source) if isinstance(source, Path) else "\n".join(map(str, source))
    if not text.strip():
        raise InputError(f"{source} is empty. Say there how to score a step from -1 to 1, or drop --rubric.")
    return text.strip()
