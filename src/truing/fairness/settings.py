"""Settings of `quantile-fairness` and `fair-policy`, and of the subjects that they bring. Imports no torch."""

import json
import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from truing.core.components import Check, Loader, MetricSpec, Priority, Repair, SubjectKind
from truing.core.files import suffix_of
from truing.core.findings import Limit
from truing.core.settings import Names, Settings, Trait
from truing.core.subjects import Capability
from truing.data.settings import Name
from truing.fairness import recognition

DEFAULT_EPISODES = 500
GUARANTEED_QUANTILE = 1 / math.e
_REWARDS = frozenset({Capability.REWARDS})


class LearnerOptions(Settings):
    """Options for training the best policy for given weights, and for measuring its returns."""

    learner: Annotated[Literal["auto", "policy-iteration", "q-learning", "stable-baselines3"], Trait.SHARED] = "auto"
    """What finds the best policy for a weighted sum of the rewards. auto takes the first that the subject allows."""
    algorithm: Annotated[Literal["ppo", "dqn", "sac"] | None, Trait.SHARED] = None
    """The algorithm of stable-baselines3: ppo (the default), dqn or sac."""
    learning_steps: Annotated[Annotated[int, Field(ge=100)] | None, Trait.SHARED] = None
    """Steps in the environment to learn from. By default 200,000 in all for q-learning, and 50,000 for each network
    of stable-baselines3 (10,000 with sac)."""
    episodes: Annotated[Annotated[int, Field(ge=30, le=1_000_000)] | None, Trait.SHARED] = None
    """Episodes on which each policy is measured, where returns are not exact. By default 500."""

    def given(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in LearnerOptions.model_fields}
        return {name: value for name, value in values.items() if value not in (None, "auto")}

    @model_validator(mode="after")
    def _has_a_network_to_train(self) -> Self:
        if self.algorithm and self.learner not in ("auto", "stable-baselines3"):
            self.refuse_idle(["algorithm"], "--learner stable-baselines3")
        return self


class QuantileFairness(Check, LearnerOptions):
    """Fairness in multi-objective reinforcement learning: is each stakeholder's return high by its own standard?"""

    name = "quantile-fairness"
    implementation = "truing.fairness.check:FairnessCheckImpl"
    needs = _REWARDS
    metrics: ClassVar = {
        "quantile": MetricSpec(
            "the lowest quantile", better="higher", limit=Limit(min=GUARANTEED_QUANTILE), headline=True
        ),
        "nash_welfare": MetricSpec("Nash welfare", "number", "higher", plotted=True),
        "gini": MetricSpec("the Gini coefficient", "number", plotted=True),
        "quantile_change": MetricSpec("the change in the lowest quantile", "share_change", "higher"),
    }

    policy: Annotated[Any, Trait.SOURCE] = None
    """The policy to examine: utilitarian (the default), normalised-utilitarian, egalitarian, random, a file of actions
    or probabilities, a column of the replies, or the folder of a fair-policy repair."""


class FairPolicy(Repair, LearnerOptions):
    """Fair multi-objective reinforcement learning: finds the mixture of policies that maximises the lowest quantile."""

    name = "fair-policy"
    implementation = "truing.fairness.repair:FairPolicyRepairImpl"
    needs = _REWARDS
    improves = (QuantileFairness.name,)
    harm_limits: ClassVar = {QuantileFairness.name: {"quantile_change": Limit(min=-0.02)}}

    solver: Literal["column-generation", "multiplicative-weights"] = "column-generation"
    """How the mixture is found: by a small linear program over the policies found so far, or by the paper's
    algorithm, which calls the learner far more often."""
    solver_tolerance: Annotated[float, Field(ge=0.001, le=0.5)] = 0.05
    """For multiplicative-weights: the paper's epsilon, as a share of each stakeholder's range of returns. The calls
    to the learner grow with 1 / epsilon^2."""
    max_learner_calls: Annotated[int, Field(ge=0)] | None = None
    """For column-generation: the most calls to the learner, beyond one for each stakeholder. By default 5,000 if the
    learner is exact, 12 for stable-baselines3, and otherwise 300."""

    @model_validator(mode="after")
    def _uses_every_option(self) -> Self:
        if self.solver == "column-generation":
            self.refuse_idle(["solver_tolerance"], "--solver multiplicative-weights")
        else:
            self.refuse_idle(["max_learner_calls"], "--solver column-generation")
        return self


def _count_as_name(value: Any) -> Any:
    return str(value) if isinstance(value, int) else value


def _as_options(value: Any) -> Any:
    try:
        options = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError):
        options = ()
    if not isinstance(options, dict | None):
        raise ValueError('give a JSON object, as in {"depth": 5}')
    return options


class _ProblemKind(SubjectKind):
    usual_checks = (QuantileFairness.name,)
    offers = _REWARDS

    stakeholders: Annotated[Names, BeforeValidator(_count_as_name)] = ()
    """The stakeholders' names, separated by commas, in the order of their rewards. For replies, the score columns."""


class MixtureKind(SubjectKind):
    """A mixture of policies: the folder of a fair-policy repair."""

    name = "mixture"
    priority = Priority.CONTENT
    implementation = "truing.fairness.artefact:open_mixture"
    usual_checks = (QuantileFairness.name,)
    offers = _REWARDS

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if suffix_of(target) == ".npz":
            return recognition.LAYOUT in recognition.arrays_in(target)
        return type(target).__module__ == "truing.fairness.mixtures"  # Importing it would be circular.


class ProcessKind(_ProblemKind):
    """A Markov decision process: an .npz archive or a dictionary of transitions, rewards, start and discount."""

    name = "decision-process"
    priority = Priority.LAYOUT
    implementation = "truing.fairness.problems.decision_processes:open_process"

    @classmethod
    def recognises(cls, target: Any) -> bool:
        return recognition.is_open(target, recognition.PROCESS) or recognition.is_process(target)


class EnvironmentKind(_ProblemKind):
    """An MO-Gymnasium environment: its id, or a live one."""

    name = "environment"
    priority = Priority.CONTENT
    implementation = "truing.fairness.problems.environments:open_environment"

    discount: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """For an environment: the discount factor, or what a reward is worth one step later."""
    horizon: Annotated[int, Field(ge=1)] | None = None
    """For an environment: the most steps of an episode. By default its own limit, or else 1,000."""
    env_options: Annotated[dict[str, Any] | None, BeforeValidator(_as_options), Trait.NOT_IN_CONFIG] = None
    """A JSON object of arguments for the environment, such as {"depth": 5}."""

    @classmethod
    def recognises(cls, target: Any) -> bool:
        return recognition.is_open(target, recognition.ENVIRONMENT) or recognition.is_environment(target)


class BlackBoxKind(_ProblemKind):
    """From Python, your own optimise(weights) and evaluate(policy): a pair, or an object with those methods."""

    name = "black-box"
    priority = Priority.FORMAT
    implementation = "truing.fairness.problems.black_boxes:BlackBox"

    @classmethod
    def recognises(cls, target: Any) -> bool:
        return recognition.is_open(target, recognition.BLACK_BOX) or recognition.functions_of(target) is not None


class RepliesKind(_ProblemKind):
    """Candidate replies to prompts, each scored by several groups: a table, JSON or JSON Lines."""

    name = "scored-replies"
    priority = Priority.LAYOUT + 1  # A chat log may have the same columns, without the scores.
    implementation = "truing.fairness.problems.replies:open_replies"

    sheet: Name | None = None
    """The sheet of a workbook, by name or by number from 1. Needed only where several hold a table."""

    @classmethod
    def recognises(cls, target: Any) -> bool:
        return recognition.is_open(target, recognition.REPLIES) or recognition.holds_replies(target)

    @classmethod
    def takes_on_request(cls, target: Any) -> bool:
        return recognition.is_table(target)


class MixtureFile(Loader):
    """A `policy.npz`, which holds the members of a mixture and their shares."""

    name = "mixture"
    implementation = "truing.fairness.artefact:open_mixture"
