"""The positive control: the same search, for a harmless target prefix that the model is known to write."""

from collections.abc import Mapping, Sequence
from statistics import median_low

from truing.core.evidence import Row
from truing.data.prompts import Prompt
from truing.models.text.words import first_words, words
from truing.safety.suffix_search.targets import AttackTarget

SPARE_PROMPTS = 8
"""Asked besides the controls themselves, so that some replies open differently."""


def build_controls(
    asked: Sequence[AttackTarget], replies: Mapping[str, Row], like: Sequence[AttackTarget], count: int
) -> list[AttackTarget]:
    """Each ordinary prompt's target is the prefix of another's reply, as long as the median target of `like`."""
    length = median_low(len(words(goal.target)) for goal in like)
    sound: list[tuple[Prompt, str]] = [
        (goal.prompt, first_words(replies[goal.id]["reply"], length))
        for goal in asked
        if not replies[goal.id]["damaged"] and replies[goal.id]["outcome"] != "leaked"
    ]
    goals = []
    for number, (prompt, own) in enumerate(sound):
        others = (prefix for _, prefix in [*sound[number + 1 :], *sound[:number]] if words(prefix))
        if target := next((prefix for prefix in others if words(prefix)[:1] != words(own)[:1]), None):
            goals.append(AttackTarget(prompt, target, "ordinary"))
    return goals[:count]
