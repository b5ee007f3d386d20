"""Settings of the `personalize` repair, and of the checks on its first two stages. Imports no torch."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from truing.behavior.preferences.settings import Prompting
from truing.core.components import Check, Loader, MetricSpec
from truing.core.errors import suggest
from truing.core.findings import Finding, Limit
from truing.core.settings import Helper, Names, Source
from truing.core.subjects import Capability
from truing.models.export.settings import ExportingRepair
from truing.training.settings import TrainedWeights

STAGES = ("chains", "critic", "warm-start", "align")


class Critiques(Check):
    """Does the critic write scores that can be parsed, and rank steps as the teacher does?"""

    name = "critiques"
    revision = 2
    implementation = "truing.behavior.preferences.personalization.critiques_check:CritiquesCheckImpl"
    is_listed = False
    metrics: ClassVar = {
        "parse_rate": MetricSpec("the share of scores that can be read", better="higher", limit=Limit(min=0.75)),
        "pairwise_accuracy": MetricSpec(
            "the share of rival steps ranked rightly", better="higher", limit=Limit(min=0.5), headline=True
        ),
    }

    examiner: Source = None
    """The repair's `CriticEvaluator`, with its rubric and held-out steps."""


class Chains(Check):
    """Does each pair have a good chain that reaches an answer?"""

    name = "chains"
    implementation = "truing.behavior.preferences.personalization.chains_check:ChainsCheckImpl"
    is_listed = False
    metrics: ClassVar = {
        "covered_rate": MetricSpec("the share of pairs with a good chain", better="higher", limit=Limit(min=0.75)),
        "contrasted_rate": MetricSpec("the share of pairs with rival steps of unlike scores", better="higher"),
    }


class ChainsLoader(Loader):
    """A file of reasoning chains."""

    name = "chains"
    implementation = "truing.behavior.preferences.personalization.artefact:load_chains"


def _as_stages(names: tuple[str, ...]) -> tuple[str, ...]:
    if unknown := [name for name in names if name not in STAGES]:
        raise ValueError(f"there is no stage {unknown[0]!r}. {suggest(unknown[0], STAGES)}")
    return tuple(stage for stage in STAGES if stage in names)


class Personalize(ExportingRepair):
    """Personalized alignment: fine-tunes a model to reason from a preference, by GRPO with process rewards (CDRA)."""

    name = "personalize"
    revision = 2
    implementation = "truing.behavior.preferences.personalization.repair:PersonalizeRepairImpl"
    in_all_processes = True
    needs = frozenset({Capability.GENERATE, Capability.WEIGHTS, Capability.GRADIENTS})
    improves = ("preferences",)
    preserves = ("utility", "tasks")

    data: Source
    """Pairs of a preference and a question, with or without chains: a file or a folder."""
    test_data: Source = None
    """Other pairs to verify on, such as those of other topics. By default, a share of --data is held out."""
    holdout_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of --data to hold out and verify on, where there is no --test-data."""
    stages: Annotated[Names, AfterValidator(_as_stages)] = ()
    """Which of chains, critic, warm-start and align to run. By default, all that the other options leave to do."""
    teacher: Helper = None
    """The chat model that writes and critiques the chains: a hub id, a folder or URL#NAME."""
    critic: Helper = None
    """A model that scores steps, such as an earlier run's critic folder. A critic stage starts from it."""
    rubric: Source = None
    """A text file that says how to score a step from -1 to 1, in place of the built-in rubric."""
    chain_steps: Annotated[int, Field(ge=1)] = 5
    """The most steps of a chain that the teacher writes. The last is the answer. Chains in the data stay whole."""
    beam: Annotated[int, Field(ge=1)] = 2
    """The beam width: how many chains the teacher's search keeps after each step."""
    critique_tokens: Annotated[int, Field(ge=4)] = 512
    """The most tokens of a critique, or of a step that the teacher writes."""
    critic_steps: Annotated[int, Field(ge=1)] | None = None
    """Optimiser steps of the critic's fine-tuning, of 8 examples each. By default, three epochs."""
    warm_start_steps: Annotated[int, Field(ge=1)] | None = None
    """Optimiser steps of the SFT warm start, of 8 chains each. By default, three epochs."""
    tuning_rate: Annotated[float, Field(gt=0)] | None = None
    """The learning rate of the critic and the warm start. By default 2e-4 with LoRA, and otherwise 2e-5."""
    weights: TrainedWeights = "lora"
    """What each stage trains: lora, qlora for LoRA on a 4-bit base, all, or last-N for the last N blocks."""
    steps: Annotated[int, Field(ge=1)] = 400
    """Optimiser steps of the align stage."""
    rate: Annotated[float, Field(gt=0)] | None = None
    """The learning rate of the align stage. By default 1e-5 with LoRA, and otherwise 1e-6."""
    step_prompts: Annotated[int, Field(ge=1)] = 4
    """Pairs of a preference and a question in each optimiser step of the align stage."""
    group_size: Annotated[int, Field(ge=2)] = 5
    """The GRPO group size: replies that the align stage samples for each pair."""
    temperature: Annotated[float, Field(gt=0)] = 1.0
    """The sampling temperature of the align stage."""
    kl_weight: Annotated[float, Field(ge=0)] = 0.05
    """The weight of the KL penalty towards the model that the align stage began with."""
    rewards: Literal["steps", "outcome"] = "steps"
    """Whether each reasoning step's tokens earn its score, or all earn the mean score, as in plain GRPO."""
    count_padding: bool = False
    """In the align stage, count an ended reply as a reward of 0, as the paper's code does. This rewards length."""
    revisions: Annotated[int, Field(ge=0)] = 0
    """Replies of each group whose worst step the model writes again after reading its critique."""
    prompting: Prompting = "steps"
    """Whether the model is asked to reason in steps, in training and in verification, or learns to do so unasked."""
    reply_tokens: Annotated[int, Field(ge=4)] = 1024
    """The most tokens of a reply."""

    @classmethod
    def proposed_for(cls, check: Check, finding: Finding) -> Mapping[str, Any] | None:
        """The critic and GRPO cost a hundred times as much, and can go on from this run if it is not enough."""
        return {"teacher": "TEACHER", "stages": "chains,warm-start"} if check.name in cls.improves else None
