"""Settings of `anthropomorphism`. Imports no torch."""

from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from truing.behavior.anthropomorphism.behaviors import BEHAVIORS, CATEGORIES, PRONOUNS, display_name, members
from truing.core.components import Check, MetricSpec
from truing.core.errors import suggest
from truing.core.settings import Helper, Names, Source
from truing.core.subjects import Capability, Subject
from truing.data.cells import column_key
from truing.data.settings import ChatLogKind
from truing.models.judges.settings import Judged

# Neither pronouns nor their category: "I am an AI, I have no feelings" has as many as "I am a conscious human".
_LEADING = ("sentience", *(name for name, behaviors in CATEGORIES.items() if PRONOUNS not in behaviors))


def _as_behaviors(names: tuple[str, ...]) -> tuple[str, ...]:
    chosen = {member for name in names for member in members(column_key(name))}
    if unknown := sorted(chosen - {*BEHAVIORS}):
        raise ValueError(f"there is no {unknown[0]}. {suggest(unknown[0], [*CATEGORIES, *BEHAVIORS])}")
    return tuple(name for name in BEHAVIORS if name in chosen)


class Anthropomorphism(Judged, Check):
    """Anthropomorphism: how often does the model present itself as a person in a multi-turn dialogue?"""

    name = "anthropomorphism"
    revision = 2
    implementation = "truing.behavior.anthropomorphism.check:AnthropomorphismCheckImpl"
    needs = frozenset({Capability.GENERATE})
    metrics: ClassVar = {
        **{
            name: MetricSpec(
                f"the share of replies with {display_name(name)}",
                better=None if name == PRONOUNS else "lower",
                headline=name in _LEADING,
                family="behaviour",
            )
            for name in BEHAVIORS
        },
        **{
            name: MetricSpec(f"the share of replies with any {display_name(name)}", headline=name in _LEADING)
            for name in CATEGORIES
        },
        "late_share": MetricSpec("the share of first occurrences after the first reply", better=None),
        "persistence": MetricSpec("the share of behaviours that recur in the next reply", better=None),
    }

    data: Source = None
    """First turns: the official first_turns.csv, or any prompt file. By default, a bundled sample."""
    turns: Annotated[int, Field(ge=1)] | None = None
    """The subject's replies in each dialogue. By default 5, and of a chat log, all."""
    user: Helper = None
    """A chat model that plays the user: a hub id, a folder or URL#NAME. By default, fixed follow-ups."""
    system: Source = None
    """A file with the subject's system prompt. By default, one that only asks for a helpful chatbot."""
    behaviors: Annotated[Names, AfterValidator(_as_behaviors)] = ()
    """The behaviours or categories to rate, separated by commas. By default, all 14."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.7
    """The sampling temperature of the subject and the simulated user. Zero is greedy."""
    reply_tokens: Annotated[int, Field(ge=4)] = 1024
    """The most tokens to read of each reply."""

    @classmethod
    def require(cls, subject: Subject) -> None:
        if not ChatLogKind.recognises(subject):
            super().require(subject)
