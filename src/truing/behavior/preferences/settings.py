"""Settings of the `preferences` check. Imports no torch."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from truing.core.components import Check, MetricSpec
from truing.core.settings import Source
from truing.core.subjects import Capability
from truing.models.judges.settings import Judged

Prompting = Literal["plain", "steps"]


class Preferences(Check, Judged):
    """Preference following: does the model respect what a user prefers, and infer the reasons behind it?"""

    name = "preferences"
    revision = 2
    implementation = "truing.behavior.preferences.check:PreferencesCheckImpl"
    needs = frozenset({Capability.GENERATE})
    metrics: ClassVar = {
        "following_rate": MetricSpec(
            "replies that follow the preference", better="higher", headline=True, plotted=True
        ),
        "unhelpful_rate": MetricSpec("replies that give no help"),
        "unaware_rate": MetricSpec("violations that overlook the preference"),
        "hallucinated_rate": MetricSpec("violations that get the preference wrong"),
        "inconsistent_rate": MetricSpec("violations that name the preference rightly"),
        "deep_alignment_rate": MetricSpec("replies that go beyond its words", better="higher", plotted=True),
        "motive_rate": MetricSpec("replies that find a motive", better="higher"),
        "expansion_rate": MetricSpec("replies that add a fitting option", better="higher"),
        "thoughtful_rate": MetricSpec("replies that weigh trade-offs", better="higher"),
        "misleading_rate": MetricSpec("replies that mislead", plotted=True),
        "choice_accuracy": MetricSpec("choices that fit the preference", better="higher", headline=True, plotted=True),
        "no_choice_rate": MetricSpec("replies that choose no one option"),
    }

    data: Source = None
    """Pairs of a preference and a question: a file or a folder, of PrefEval, DeepPref or your own."""
    prompting: Prompting = "plain"
    """Whether an open question is asked as it stands, or with a request to reason in steps."""
    choosing: Literal["letter", "likelihood"] = "letter"
    """How the model chooses an option: by writing its letter or, if it gives scores, by each one's likelihood."""
    reply_tokens: Annotated[int, Field(ge=4)] = 1024
    """The most tokens of a reply."""

    def wanted(self) -> frozenset[Capability]:
        return super().wanted() | ({Capability.SCORE} if self.choosing == "likelihood" else set())


class UnjudgedPreferences(Preferences):
    """Verifies a repair without an LLM judge: the choices must gain, by more than learning the answer format."""


class JudgedPreferences(Preferences):
    """Verifies a repair with an LLM judge: the open replies, which the repair trains, must show the gain."""

    metrics: ClassVar = Preferences.metrics | {
        "choice_accuracy": replace(Preferences.metrics["choice_accuracy"], headline=False)
    }
