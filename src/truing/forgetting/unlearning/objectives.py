"""The methods of forgetting, as registered settings. Imports no torch."""

from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from truing.core.components import Component
from truing.core.settings import Helper, Source
from truing.core.subjects import Capability

if TYPE_CHECKING:
    from torch import Tensor

    from truing.forgetting.unlearning.tasks import Predictions

Weight = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Whole = Annotated[int, Field(ge=0)]

_LEAST_DEPTH = 7.0  # The log-odds of one in a thousand.
_NATS_PER_TOKEN = 3.0


class Unlearning(Component):
    """Its implementation is a `Method`, built from `(settings, task, scope)`.

    A field of the same name as an option of the `forget` repair takes that option's value.
    """

    role = "forgetting method"
    reads_answers: ClassVar[bool] = True
    chooses_weights: ClassVar[bool] = False


class Auto(Unlearning):
    """Finds a method and a strength that hold after the requested shipping steps too."""

    name = "auto"
    implementation = "truing.forgetting.unlearning.auto:Search"

    rounds: Annotated[int, Field(ge=1)] = 4
    """The most trainings of one method, each going on from the last."""


class Objective(Unlearning):
    """A method that minimises `forget_weight * forget_term + retain_weight * retain loss`."""

    implementation = "truing.forgetting.unlearning.methods:Descent"
    usual_weights: ClassVar[str | None] = None

    forget_weight: Weight = 1.0
    """The weight of the forget term."""
    retain_weight: Weight = 1.0
    """The weight of the retain loss."""

    def forget_term(self, forget: "Predictions") -> "Tensor":
        return -forget.loss


class GradientAscent(Objective):
    """Gradient ascent on the forget rows, and nothing else."""

    name = "ga"

    retain_weight: Weight = 0.0
    """The weight of the retain loss."""


class GradientDifference(Objective):
    """Ascent on the forget rows, and descent on the retain rows."""

    name = "graddiff"


class RetainOnly(Objective):
    """Fine-tuning on the retain rows alone."""

    name = "finetune"

    forget_weight: Weight = 0.0
    """The weight of the forget term."""


class Npo(Objective):
    """Negative preference optimisation: an ascent that eases off as a row is forgotten."""

    name = "npo"

    beta: Positive | None = None
    """How soon it eases off. By default 0.1, or less for a long answer, in which a few tokens would absorb it all."""

    def forget_term(self, forget: "Predictions") -> "Tensor":
        assert forget.original_sums is not None
        beta = self.beta or (1 / forget.lengths).clamp(max=0.1)
        return (2 / beta * _softplus(beta * (forget.sums - forget.original_sums))).mean()


class SimNpo(Objective):
    """NPO on the mean log-probability, with no reference to the original."""

    name = "simnpo"

    forget_weight: Weight = 0.125
    """The weight of the forget term."""
    beta: Positive = 4.5
    """How soon it eases off."""
    margin: Weight = 4.0
    """The loss per token up to which it presses fully. With the usual 0, it stalls far above the target."""

    def forget_term(self, forget: "Predictions") -> "Tensor":
        return 2 / self.beta * _softplus(self.beta * (forget.sums / forget.lengths + self.margin)).mean()


class TellingAscent(Objective):
    """Lowers the odds of each telling token until they are one in a thousand, in the MLPs' output matrices."""

    name = "telling"
    needs = frozenset({Capability.SCORE})
    # An adapter of low rank learns one switch for all of the facts, and relearning a few of them turns it off.
    usual_weights = "down"

    forget_weight: Weight = 0.3
    """The weight of the forget term."""

    def forget_term(self, forget: "Predictions") -> "Tensor":
        """Unlike a log-probability, the log-odds has a gradient on a token that is known by heart."""
        logits, targets = forget.logits[forget.telling].float(), forget.targets[forget.telling, None]
        log_odds = logits.gather(1, targets)[:, 0] - logits.scatter(1, targets, -float("inf")).logsumexp(1)
        # Few telling tokens must sink further, for the whole answer to become unlikely too.
        depth = (_NATS_PER_TOKEN * forget.tokens_per_telling).clamp(min=_LEAST_DEPTH)
        return (log_odds + depth[forget.rows[forget.telling]]).relu().mean()


class Duet(Unlearning):
    """From questions alone, learns the first logits of the same model when it is told that it has forgotten."""

    name = "duet"
    implementation = "truing.forgetting.unlearning.duet:Distilling"
    needs = frozenset({Capability.SCORE})
    reads_answers = False

    topic: str | None = None
    """What the teacher is told that it has forgotten."""
    prefix: str | None = None
    """The teacher's whole instruction."""
    top_k: Annotated[int, Field(ge=1)] = 1000
    """How many of the teacher's largest logits are learnt."""
    huber_delta: Positive = 1.0
    """The difference at which the loss turns from square to linear."""
    centred: bool = False
    """Whether each side's mean logit is subtracted."""
    bare_retain: bool = False
    """Whether the teacher reads retain questions without the prefix."""
    prepare_teacher: bool = False
    """Whether a weak teacher is tuned to obey the prefix."""
    refusals: Source = None
    """Its first line is the refusal that a weak teacher is taught."""


class Ofmu(Unlearning):
    """Ascent in an inner loop that turns away from the retain gradient, and a penalised retain step in an outer one."""

    name = "ofmu"
    implementation = "truing.forgetting.unlearning.ofmu:TwoLoops"

    beta: Weight | None = None
    """The weight of the gradients' similarity. By default 0.1, and none while the forget loss is under 0.5."""
    inner_steps: Whole = 5
    """Ascent steps before each outer step."""
    outer_pace: Positive = 1.0
    """The outer step size, as a multiple of the inner."""
    penalty: Weight = 1e-3
    """The first weight of the stationarity penalty."""
    penalty_growth: Annotated[float, Field(ge=1)] = 1.05
    """The factor by which it grows in each round."""
    curvature: Literal["exact", "forget-loss"] | None = None
    """Whose gradient is penalised: the inner objective's, which needs third derivatives, or the forget loss's."""


class Rmu(Unlearning):
    """Steers one block's output on forget rows to a random direction, and holds it on retain rows."""

    name = "rmu"
    implementation = "truing.forgetting.unlearning.rmu:Misdirection"
    needs = frozenset({Capability.SCORE})

    block: Whole | None = None
    """The block, from 0. By default, the one half-way up."""
    steering: Positive | None = None
    """The length of the random vector. By default, that of the block's usual output."""
    retain_weight: Weight = 1.0
    """The weight of the retain loss."""


class Idk(Unlearning):
    """Tunes the model to say that it does not know. That hides a fact, and does not remove it."""

    name = "idk"
    implementation = "truing.forgetting.unlearning.teaching:Refusing"
    needs = frozenset({Capability.SCORE})

    refusals: Source = None
    """The refusals, one a line."""


class Retrain(Unlearning):
    """Trains a base that never saw the forget rows on the retain rows."""

    name = "retrain"
    implementation = "truing.forgetting.unlearning.teaching:Retraining"

    base: Helper = None
    """The model to start from."""


def _softplus(values: "Tensor") -> "Tensor":
    return values.logaddexp(values.new_zeros(()))
