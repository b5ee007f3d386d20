"""Which prompts make the vectors, which choose the site and which test it; and which class is steered to which."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from truing.behavior.planning.prompts import Cue
from truing.core.errors import InputError
from truing.core.fingerprints import item_id
from truing.core.scope import Scope
from truing.core.wording import count

_QUICK_PROMPTS = 8
_WITH_ARTICLE = re.compile(r"(an?) (.+)", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class PromptClass:
    name: str
    answers: tuple[str, ...]
    train: list[Cue]
    search: list[Cue]
    test: list[Cue]
    neutral: list[Cue]

    @property
    def noun(self) -> str:
        return found[2] if (found := _WITH_ARTICLE.fullmatch(self.name)) else self.name

    @property
    def article(self) -> str:
        """By the first letter, unless the name has its own, as in "an hour"."""
        if found := _WITH_ARTICLE.fullmatch(self.name):
            return found[1].lower()
        return "an" if self.name[0].lower() in "aeiou" else "a"


@dataclass(frozen=True)
class Probe:
    """One prompt, to be steered from its own class to another."""

    source: PromptClass
    target: PromptClass
    cue: Cue

    @cached_property
    def id(self) -> str:
        return item_id(self.source.name, self.target.name, self.cue.text, self.is_neutral)

    @property
    def pair(self) -> str:
        return f"{self.source.name} to {self.target.name}"

    @property
    def is_neutral(self) -> bool:
        return self.cue.split == "neutral"


def divide(cues: Sequence[Cue], search_prompts: int, scope: Scope) -> dict[str, PromptClass]:
    """The classes by lower-case name. A class without test prompts gives up a third of its prompts for that."""
    groups: dict[str, list[Cue]] = {}
    for cue in cues:
        groups.setdefault(cue.group.lower(), []).append(cue)
    if len(groups) < 2:
        raise InputError(f"{cues[0].place}: all prompts are of the class {cues[0].group!r}. Add a second class.")
    return {key: _divided(groups[key], search_prompts, scope) for key in sorted(groups)}


def _divided(cues: list[Cue], search_prompts: int, scope: Scope) -> PromptClass:
    def distinct(*splits: str | None) -> list[Cue]:
        return scope.shuffled({cue.id: cue for cue in cues if cue.split in splits}.values())

    name, train, test = cues[0].group, distinct("train", None), distinct("test")
    tested = {cue.id for cue in test} or {cue.id for cue in train[: max(1, len(train) // 3)]}
    kept = [cue for cue in train if cue.id not in tested]
    if test and len(kept) < len(train):
        scope.note(f"Left {count(len(train) - len(kept), 'test prompt')} out of the training prompts of {name!r}.")
    if len(kept) < 2:
        raise InputError(
            f"{cues[0].place}: the class {name!r} has {count(len(kept), 'prompt')} to train on, besides those to test. "
            "It needs two at the least, and about 20 in all to show anything."
        )
    held = min(search_prompts, max(1, len(kept) // 3))
    answers = tuple(dict.fromkeys(answer for cue in cues for answer in cue.answers))
    test = test or [cue for cue in train if cue.id in tested]
    return PromptClass(name, answers, kept[held:], kept[:held], test, distinct("neutral"))


def usual_pairs(classes: Sequence[PromptClass], *, by_article: bool) -> list[tuple[PromptClass, PromptClass]]:
    """Each class is steered to the next. A noun prefers the one with its neutral questions, then the other article."""

    def partner(index: int) -> PromptClass:
        source, others = classes[index], [*classes[index + 1 :], *classes[:index]]
        neutral = {cue.id for cue in source.neutral}
        return max(
            others,
            key=lambda other: (
                bool(neutral) and neutral == {cue.id for cue in other.neutral},
                by_article and other.article != source.article,
            ),
        )

    return [(source, partner(index)) for index, source in enumerate(classes)]


def probes_of(source: PromptClass, target: PromptClass, scope: Scope) -> list[Probe]:
    """The test prompts of the source, and the neutral ones that both classes list."""
    shared = {cue.id for cue in target.neutral}
    lists = {"test prompts": source.test, "neutral prompts": [cue for cue in source.neutral if cue.id in shared]}
    chosen = (scope.select(cues, f"{what} of a class", quick=_QUICK_PROMPTS) for what, cues in lists.items())
    return [Probe(source, target, cue) for cues in chosen for cue in cues]
