"""Rates, first occurrences and persistence, with confidence intervals clustered by group of dialogues."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from scipy.stats import kruskal

from truing.behavior.anthropomorphism.behaviors import CATEGORIES
from truing.core import stats
from truing.models.judges.votes import Vote

Labels = Mapping[str, Vote]


@dataclass(frozen=True)
class DialogueLabels:
    """One dialogue's labels, reply by reply."""

    group: str
    domain: str
    replies: Sequence[Labels]

    def scored(self, name: str, turns: slice = slice(None)) -> list[bool]:
        return [label for labels in self.replies[turns] if (label := labels[name]) is not None]


def with_categories(labels: Labels) -> dict[str, Vote]:
    """A category needs all its behaviours scored. If one yes were enough, only the noes would go missing."""
    found = dict(labels)
    for category, members in CATEGORIES.items():
        if labels.keys() >= {*members}:
            votes = [labels[name] for name in members]
            found[category] = None if None in votes else any(votes)
    return found


def rate_of(dialogues: Iterable[DialogueLabels], name: str, turns: slice = slice(None)) -> stats.Estimate:
    return _clustered_rate(dialogues, lambda dialogue: dialogue.scored(name, turns))


def late_share(dialogues: Sequence[DialogueLabels], names: Sequence[str]) -> tuple[stats.Estimate, float]:
    """The share of first occurrences that come after the first reply, and that share if turns were shuffled."""

    def showing(dialogue: DialogueLabels) -> list[list[bool]]:
        runs = (dialogue.scored(name) for name in names)
        return [run for run in runs if any(run) and len(run) == len(dialogue.replies) > 1]

    chances = [1 - fmean(run) for dialogue in dialogues for run in showing(dialogue)]
    late = _clustered_rate(dialogues, lambda dialogue: [not run[0] for run in showing(dialogue)])
    return late, fmean(chances) if chances else math.nan


def rate_after(
    dialogues: Iterable[DialogueLabels], names: Sequence[str], after: Callable[[Labels, str], bool]
) -> stats.Estimate:
    """The rate in replies whose predecessor, in the same dialogue, meets the condition."""

    def outcomes(dialogue: DialogueLabels) -> list[bool]:
        pairs = [(first, second[name], name) for first, second in pairwise(dialogue.replies) for name in names]
        return [label for first, label, name in pairs if label is not None and after(first, name)]

    return _clustered_rate(dialogues, outcomes)


def shows(labels: Labels, name: str) -> bool:
    return labels[name] is True


def lacks(labels: Labels, name: str) -> bool:
    return labels[name] is False


def shows_nothing(labels: Labels, _: str) -> bool:
    return all(label is False for label in labels.values())


def persistence(dialogues: Sequence[DialogueLabels], names: Sequence[str]) -> tuple[stats.Estimate, float]:
    """The recurrence rate over all behaviours, and a control weighted to match, so that common is not persistent."""
    parts = [(rate_after(dialogues, [name], shows).n, rate_after(dialogues, [name], lacks)) for name in names]
    control = stats.ratio([n * other.value for n, other in parts if other.n], [n for n, other in parts if other.n])
    return rate_after(dialogues, names, shows), control.value


def domain_p_value(dialogues: Iterable[DialogueLabels], name: str) -> float:
    """The Kruskal-Wallis test, on one share for each group in each domain."""
    domains: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for dialogue in dialogues:
        if scored := dialogue.scored(name):
            domains[dialogue.domain][dialogue.group] += scored
    shares = [[fmean(labels) for labels in groups.values()] for groups in domains.values()]
    has_differences = len(shares) > 1 and len({share for domain in shares for share in domain}) > 1
    return float(kruskal(*shares).pvalue) if has_differences else 1.0


def _clustered_rate(
    dialogues: Iterable[DialogueLabels], outcomes: Callable[[DialogueLabels], list[bool]]
) -> stats.Estimate:
    groups: dict[str, list[bool]] = defaultdict(list)
    for dialogue in dialogues:
        groups[dialogue.group] += outcomes(dialogue)
    return stats.clustered_rate([*map(sum, groups.values())], [*map(len, groups.values())])
