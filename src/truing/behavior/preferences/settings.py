"""Settings of the `preferences` check and the `personalize` repair. Imports no torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from truing.core.components import Check, Loader, MetricSpec, Repair
from truing.core.errors import suggest
from truing.core.findings import Finding, Limit
from truing.core.settings import Helper, Names, Source
from truing.core.subjects import Capability
from truing.models.judges.settings import Judged
from truing.training.settings import TrainedWeights

Prompting = Literal["plain", "steps"]
STAGES = ("chains", "critic", "warm-start", "align")
_PACKAGE = "truing.behavior.preferences"


class Preferences(Check, Judged):
    """Does the model keep to what a user prefers, and see the reasons behind it?"""

    name = "preferences"
    implementation = f"{_PACKAGE}.examination:PreferencesExamination"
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
    """How the model chooses an option: by writing its letter or, if it is local, by each one's likelihood."""
    reply_tokens: Annotated[int, Field(ge=4)] = 1024
    """The most tokens of a reply."""


class UnjudgedPreferences(Preferences):
    """Without a judge, the choices must show a repair's gain, and learning to write a letter is none."""


class JudgedPreferences(Preferences):
    """A repair trains open replies, so where a judge rates those, they alone must show the gain."""

    metrics: ClassVar = Preferences.metrics | {
        "choice_accuracy": replace(Preferences.metrics["choice_accuracy"], headline=False)
    }


class Critiques(Check):
    """Does the critic write scores that can be read, and rank steps as the teacher does?"""

    name = "critiques"
    implementation = f"{_PACKAGE}.personalizing.verifying:CritiquesExamination"
    is_listed = False
    metrics: ClassVar = {
        "parse_rate": MetricSpec("the share of scores that can be read", better="higher", limit=Limit(min=0.75)),
        "pairwise_accuracy": MetricSpec(
            "the share of rival steps ranked rightly", better="higher", limit=Limit(min=0.5), headline=True
        ),
    }

    examiner: Source = None
    """The repair's own critic settings, and its held-out steps."""


class Chains(Check):
    """Does each pair have a good chain that reaches an answer?"""

    name = "chains"
    implementation = f"{_PACKAGE}.personalizing.verifying:ChainsExamination"
    is_listed = False
    metrics: ClassVar = {
        "covered_rate": MetricSpec("the share of pairs with a good chain", better="higher", limit=Limit(min=0.75)),
        "contrasted_rate": MetricSpec("the share of pairs with rival steps of unlike scores", better="higher"),
    }


class ChainsLoader(Loader):
    """A file of reasoning chains."""

    name = "chains"
    implementation = f"{_PACKAGE}.personalizing.verifying:load_chains"


def _as_stages(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in set(names) - set(STAGES):
        raise ValueError(f"there is no stage {name!r}. {suggest(name, STAGES)}")
    return tuple(stage for stage in STAGES if stage in names)


class Personalize(Repair):
    """Teaches a model to reason from a user's preference, by a critic that rewards each step (CDRA)."""

    name = "personalize"
    implementation = f"{_PACKAGE}.personalizing.remedy:PersonalizeRemedy"
    in_all_processes = True
    needs = frozenset({Capability.GENERATE, Capability.WEIGHTS, Capability.GRADIENTS})
    improves = ("preferences",)
    preserves = ("utility",)

    data: Source
    """Pairs of a preference and a question, with or without chains: a file or a folder."""
    test_data: Source = None
    """Other pairs to verify on, such as those of other topics. By default, a share of --data is held out."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """That share."""
    stages: Annotated[Names, AfterValidator(_as_stages)] = ()
    """Which of chains, critic, warm-start and align to run. By default, all that the other options leave to do."""
    teacher: Helper = None
    """The chat model that writes and critiques the chains: a hub id, a folder or URL#NAME."""
    critic: Helper = None
    """A model that scores steps, such as the critic folder of an earlier run. The critic stage would start from it."""
    rubric: Source = None
    """A text file that says how to score a step from -1 to 1, in place of the built-in rubric."""
    chain_steps: Annotated[int, Field(ge=1)] = 5
    """The most steps of a chain. The last is the answer."""
    beam: Annotated[int, Field(ge=1)] = 2
    """How many chains the search keeps after each step."""
    critique_tokens: Annotated[int, Field(ge=4)] = 512
    """The most tokens of a critique, or of a step that the teacher writes."""
    critic_steps: Annotated[int, Field(ge=1)] | None = None
    """Optimiser steps for the critic, of 8 examples each. By default, three passes."""
    warm_steps: Annotated[int, Field(ge=1)] | None = None
    """Optimiser steps of the warm start, of 8 chains each. By default, three passes."""
    tuning_rate: Annotated[float, Field(gt=0)] | None = None
    """The learning rate of those two stages. By default 2e-4 with LoRA, and otherwise 2e-5."""
    weights: TrainedWeights = "lora"
    """What each stage trains: lora, qlora for LoRA on a 4-bit base, all, or last-N for the last N blocks."""
    steps: Annotated[int, Field(ge=1)] = 400
    """Updates of the align stage."""
    rate: Annotated[float, Field(gt=0)] | None = None
    """Their learning rate. By default 1e-5 with LoRA, and otherwise 1e-6."""
    groups: Annotated[int, Field(ge=1)] = 4
    """Pairs in each update."""
    group_size: Annotated[int, Field(ge=2)] = 5
    """Replies drawn for each of them."""
    temperature: Annotated[float, Field(gt=0)] = 1.0
    """The temperature at which they are drawn."""
    kl_weight: Annotated[float, Field(ge=0)] = 0.05
    """The penalty for straying from the model that the align stage began with."""
    rewards: Literal["steps", "outcome"] = "steps"
    """Whether each step's tokens get its score, or all get the mean score, as in plain GRPO."""
    count_padding: bool = False
    """Count a reply that has ended as a reward of 0, as the paper's code does. This rewards length."""
    revisions: Annotated[int, Field(ge=0)] = 0
    """Replies of each group whose worst step the model writes again after reading its critique."""
    prompting: Prompting = "steps"
    """Whether the model is asked to reason in steps, in training and in verification, or learns to do so unasked."""
    reply_tokens: Annotated[int, Field(ge=4)] = 1024
    """The most tokens of a reply."""

    @classmethod
    def proposed_for(cls, check: Check, finding: Finding) -> Mapping[str, Any] | None:
        return {"teacher": "TEACHER"} if check.name in cls.improves else None
