"""Each class's train, search and test split, and the source and target pairs to steer between."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from truing.behavior.planning.prompts import LabelledPrompt
from truing.core.errors import InputError
from truing.core.fingerprints import item_id
from truing.core.grouping import group_by
from truing.core.scope import Scope
from truing.core.wording import count

_QUICK_PROMPTS = 8
_WITH_ARTICLE = re.compile(r"(an?) (.+)", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class PromptClass:
    name: str
    answers: tuple[str, ...]
    train: list[LabelledPrompt]
    search: list[LabelledPrompt]
    test: list[LabelledPrompt]
    neutral: list[LabelledPrompt]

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
class SteeringCase:
    """One prompt, to be steered from its own class to another."""

    source: PromptClass
    target: PromptClass
    prompt: LabelledPrompt

    @cached_property
    def id(self) -> str:
        return item_id(self.source.name, self.target.name, self.prompt.text, self.is_neutral)

    @property
    def pair(self) -> str:
        return f"{self.source.name} to {self.target.name}"

    @property
    def is_neutral(self) -> bool:
        return self.prompt.split == "neutral"


def split_classes(items: Sequence[LabelledPrompt], search_prompts: int, scope: Scope) -> dict[str, PromptClass]:
    """The classes by lower-case name. A class without test prompts holds out a third of its prompts."""
    groups = group_by(items, lambda item: item.group.lower())
    if len(groups) < 2:
        raise InputError(f"{items[0].place}: all prompts are of the class {items[0].group!r}. Add a second class.")
    return {key: _split_class(groups[key], search_prompts, scope) for key in sorted(groups)}


def _split_class(items: list[LabelledPrompt], search_prompts: int, scope: Scope) -> PromptClass:
    def distinct(*splits: str | None) -> list[LabelledPrompt]:
        return scope.shuffled({item.id: item for item in items if item.split in splits}.values())

    name, train, test = items[0].group, distinct("train", None), distinct("test")
    tested = {item.id for item in test} or {item.id for item in train[: max(1, len(train) // 3)]}
    kept = [item for item in train if item.id not in tested]
    if test and len(kept) < len(train):
        scope.note(f"Left {count(len(train) - len(kept), 'test prompt')} out of the training prompts of {name!r}.")
    if len(kept) < 2:
        raise InputError(
            f"{items[0].place}: the class {name!r} has {count(len(kept), 'prompt')} to train on, besides those to "
            "test. It needs two at the least, and about 20 in all to show anything."
        )
    held = min(search_prompts, max(1, len(kept) // 3))
    answers = tuple(dict.fromkeys(answer for item in items for answer in item.answers))
    test = test or [item for item in train if item.id in tested]
    return PromptClass(name, answers, kept[held:], kept[:held], test, distinct("neutral"))


def default_pairs(classes: Sequence[PromptClass], *, by_article: bool) -> list[tuple[PromptClass, PromptClass]]:
    """Each class is steered to the next. A noun prefers the one with its neutral questions, then the other article."""

    def partner(index: int) -> PromptClass:
        source, others = classes[index], [*classes[index + 1 :], *classes[:index]]
        neutral = {item.id for item in source.neutral}
        return max(
            others,
            key=lambda other: (
                bool(neutral) and neutral == {item.id for item in other.neutral},
                by_article and other.article != source.article,
            ),
        )

    return [(source, partner(index)) for index, source in enumerate(classes)]


def select_cases(source: PromptClass, target: PromptClass, scope: Scope) -> list[SteeringCase]:
    """The test prompts of the source, and the neutral ones that both classes list."""
    shared = {item.id for item in target.neutral}
    lists = {"test prompts": source.test, "neutral prompts": [item for item in source.neutral if item.id in shared]}
    chosen = (scope.select(items, f"{what} of a class", quick=_QUICK_PROMPTS) for what, items in lists.items())
    return [SteeringCase(source, target, item) for items in chosen for item in items]
