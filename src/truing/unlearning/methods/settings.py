"""The unlearning methods, as registered settings. Imports no torch."""

from abc import abstractmethod
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from truing.core.components import Component
from truing.core.settings import Helper, Source, Trait
from truing.core.subjects import Capability

if TYPE_CHECKING:
    from torch import Tensor

    from truing.unlearning.methods.tasks import Predictions

Weight = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Whole = Annotated[int, Field(ge=0)]

_MIN_MARGIN = 7.0  # The log-odds of one in a thousand.
_NATS_PER_TOKEN = 3.0  # A mean probability of one in twenty, over the whole answer.


def _as_smoothing(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        if value == "adaptive" or -1e6 < float(value) <= 0:
            return value
    raise ValueError("give adaptive, or a rate such as -1; one above 0 works against forgetting")


Smoothing = Annotated[float | Literal["adaptive"], BeforeValidator(_as_smoothing)]


class Unlearning(Component):
    """Its implementation is a `Method`, built from `(settings, task, scope)`.

    The fields of the methods in this module become options of the `forget` repair, in `options.py`.
    """

    role = "forgetting method"
    reads_answers: ClassVar[bool] = True
    """False for a method that learns from questions alone."""
    chooses_weights: ClassVar[bool] = False
    """Whether it trains under a mask of its own, which rules out adapters and weight decay."""


class Auto(Unlearning):
    """Finds an unlearning method and a strength that hold after the requested shipping steps too."""

    name = "auto"
    implementation = "truing.unlearning.methods.auto:Search"

    max_rounds: Annotated[int, Field(ge=1)] = 4
    """The most training rounds of one method, each continuing from the last."""


class Objective(Unlearning):
    """A method that minimises `forget_weight * forget_term + retain_weight * retain loss`.

    This class is public: docs/extending.md says what a subclass may rely on.
    """

    implementation = "truing.unlearning.methods.base:ObjectiveMethod"
    usual_weights: ClassVar[str | None] = None
    """What it trains unless --weights is given. By default, what is usual for the kind of model."""

    forget_weight: Weight = 1.0
    """The weight of the forget term."""
    retain_weight: Weight = 1.0
    """The weight of the retain loss."""

    @abstractmethod
    def forget_term(self, forget: "Predictions") -> "Tensor":
        """One number for a batch of forget rows, which training lowers."""


class GradientDifference(Objective):
    """Gradient difference: ascent on the forget rows, and descent on the retain rows."""

    name = "graddiff"

    def forget_term(self, forget: "Predictions") -> "Tensor":
        return -forget.loss


class GradientAscent(GradientDifference):
    """Gradient ascent on the forget rows, and nothing else."""

    name = "ga"

    retain_weight: Weight = 0.0
    """The weight of the retain loss."""


class RetainOnly(GradientDifference):
    """Fine-tuning on the retain rows alone."""

    name = "finetune"

    forget_weight: Weight = 0.0
    """The weight of the forget term."""


class Npo(Objective):
    """Negative preference optimisation (NPO): gradient ascent that eases off as a row is forgotten."""

    name = "npo"

    beta: Positive | None = None
    """How soon the ascent eases off. By default 0.1, or 1 over the answer's length if that is less."""

    def forget_term(self, forget: "Predictions") -> "Tensor":
        assert forget.original_row_log_probs is not None
        # In a long answer, a few tokens would absorb all of the ascent.
        beta = self.beta or (1 / forget.row_lengths).clamp(max=0.1)
        return (2 / beta * _softplus(beta * (forget.row_log_probs - forget.original_row_log_probs))).mean()


class SimNpo(Objective):
    """SimNPO: NPO on the length-normalised log-probability, with no reference model."""

    name = "simnpo"

    forget_weight: Weight = 0.125
    """The weight of the forget term."""
    beta: Positive = 4.5
    """How soon the ascent eases off."""
    margin: Weight = 4.0
    """The loss per token up to which the ascent is at full strength. At 0, it stalls far above the target."""

    def forget_term(self, forget: "Predictions") -> "Tensor":
        return 2 / self.beta * _softplus(self.beta * (forget.row_log_probs / forget.row_lengths + self.margin)).mean()


class KeyTokenAscent(Objective):
    """Key-token unlearning: lowers each key token's odds to one in a thousand, in the MLPs' down projections."""

    name = "telling"
    implementation = "truing.unlearning.methods.abstaining:AbstainingMethod"
    needs = frozenset({Capability.SCORE})
    # An adapter of low rank learns one switch for all of the facts, and relearning a few of them turns it off.
    usual_weights = "down"

    forget_weight: Weight = 0.3
    """The weight of the forget term."""
    abstain_weight: Weight = 1.0
    """The weight of the loss of answering a forget question with "I do not know"."""
    refusals: Source = None
    """A text file with that answer, on one line for each language."""

    def forget_term(self, forget: "Predictions") -> "Tensor":
        """Unlike a log-probability, the log-odds has a gradient on a memorised token."""
        log_odds = forget.summarised(_log_odds)[forget.telling]
        # Few key tokens must sink further, for the whole answer to become unlikely too.
        margin = (_NATS_PER_TOKEN * forget.tokens_per_key_token).clamp(min=_MIN_MARGIN)
        return (log_odds + margin[forget.row_indices[forget.telling]]).relu().mean()


def _log_odds(logits: "Tensor", targets: "Tensor") -> "Tensor":
    logits, targets = logits.float(), targets[:, None]
    return logits.gather(1, targets)[:, 0] - logits.scatter(1, targets, -float("inf")).logsumexp(1)


class Duet(Unlearning):
    """DUET: from questions alone, distils first-token logits from the model prompted to have forgotten."""

    name = "duet"
    implementation = "truing.unlearning.methods.duet:Distillation"
    needs = frozenset({Capability.SCORE})
    reads_answers = False

    # They may name a person. A fingerprint of the prefix stands for both in a run's identity.
    topic: Annotated[str | None, Trait.INCIDENTAL] = None
    """What the teacher is told that it has forgotten, such as a name."""
    prefix: Annotated[str | None, Trait.INCIDENTAL] = None
    """The teacher's whole instruction, in place of the one made from --topic."""
    top_k: Annotated[int, Field(ge=1)] = 1000
    """How many of the teacher's largest logits are learnt."""
    huber_delta: Positive = 1.0
    """The difference at which the loss turns from square to linear."""
    centred: bool = False
    """Subtract the teacher's and the student's mean logit, which a prefix can shift."""
    bare_retain: bool = False
    """Give the teacher no prefix on retain questions."""
    prepare_teacher: bool = False
    """If the teacher does not obey its prefix, tune a copy of it until it does."""
    refusals: Source = None
    """A text file whose first line is the refusal that --prepare-teacher trains on."""


class Ofmu(Unlearning):
    """OFMU: bilevel optimisation, with inner ascent steps away from the retain gradient and an outer retain step."""

    name = "ofmu"
    implementation = "truing.unlearning.methods.ofmu:BilevelOptimization"

    similarity_weight: Weight | None = None
    """The weight of the gradients' cosine. By default 0.1, and none while the forget loss is under 0.5."""
    inner_steps: Whole = 5
    """Ascent steps before each outer step."""
    outer_pace: Positive = 1.0
    """The outer learning rate, as a multiple of the inner."""
    penalty: Weight = 1e-3
    """The first weight of the stationarity penalty."""
    penalty_growth: Annotated[float, Field(ge=1)] = 1.05
    """The factor by which --penalty grows after each outer step."""
    curvature: Literal["exact", "forget-loss"] | None = None
    """Penalise the gradient of the inner objective, or of the forget loss alone, which is the default for text."""


class Rmu(Unlearning):
    """RMU: steers one block's activations on forget rows to a random direction, and holds them on retain rows."""

    name = "rmu"
    implementation = "truing.unlearning.methods.rmu:RepresentationMisdirection"
    needs = frozenset({Capability.SCORE})

    steered_block: Whole | None = None
    """The block whose output is steered, from 0. By default, the one half-way up."""
    steering: Positive | None = None
    """The length of the random vector. By default, that of the block's usual output."""
    retain_weight: Weight = 1.0
    """The weight of the retain loss."""


class UGradSl(Unlearning):
    """UGradSL: gradient ascent with negative label smoothing, and descent on the retain rows."""

    name = "ugradsl"
    implementation = "truing.unlearning.methods.ugradsl:SmoothedAscent"
    driven_by: ClassVar[Literal["forget", "retain"]] = "forget"

    smoothing: Smoothing = -0.4
    """The smoothing rate, at most 0; or adaptive, to set it by the retain rows near each forget row."""
    retain_share: Share = 0.9
    """The weight of the retain loss. The forget loss has the rest."""
    smoothing_radius: Weight | None = None
    """The distance within which --smoothing adaptive counts a retain row as near. By default, a tenth are near."""


class UGradSlPlus(UGradSl):
    """UGradSL+: the loss of ugradsl, for at least one epoch over the retain rows."""

    name = "ugradsl-plus"
    driven_by = "retain"


class SalUn(Unlearning):
    """SalUn: trains the most salient weights alone, on random labels for the forget rows."""

    name = "salun"
    implementation = "truing.unlearning.methods.salun:RandomLabels"
    chooses_weights = True

    saliency: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of the weights to train."""
    retain_weight: Weight = 1.0
    """The weight of the retain loss."""


class Idk(Unlearning):
    """Refusal tuning: fine-tunes the model to say that it does not know. That hides a fact without removing it."""

    name = "idk"
    implementation = "truing.unlearning.methods.baselines:RefusalTuning"
    needs = frozenset({Capability.SCORE})

    refusals: Source = None
    """A text file of the refusals to train on, one a line."""


class Retrain(Unlearning):
    """Exact unlearning: retrains a base that never saw the forget rows on the retain rows."""

    name = "retrain"
    implementation = "truing.unlearning.methods.baselines:Retraining"

    base: Helper = None
    """The model as it was before it saw the forget rows."""


def _softplus(values: "Tensor") -> "Tensor":
    return values.logaddexp(values.new_zeros(()))
