"""Settings of the `recall` check and the `forget` repair. Imports no torch."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from truing.core.components import Check, Priority, SubjectKind
from truing.core.files import user_path
from truing.core.findings import Finding
from truing.core.settings import Helper, Settings, Source, Trait
from truing.core.subjects import Capability, Subject
from truing.models.export.settings import ExportingRepair
from truing.training.settings import TrainedWeights
from truing.unlearning.classifiers.settings import CLASSIFIER_METRICS, ClassifierRows
from truing.unlearning.methods.options import MethodOptions
from truing.unlearning.methods.settings import Positive, Share, Weight, Whole
from truing.unlearning.recall.metric_specs import FORGOTTEN, METRICS

_LOG_START = re.compile(rb'\W*\{\s*"eval_(log|real)\w*\.json"')


def _as_texts(value: Any) -> Any:
    if isinstance(value, Mapping):
        value = [
            f"{key}={one}" for key, given in value.items() for one in (given if isinstance(given, list) else [given])
        ]
    return (value,) if isinstance(value, str) else value


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int) else value


Texts = Annotated[tuple[str, ...], BeforeValidator(_as_texts), Trait.INCIDENTAL]
"""They may name a person. The rows that they select stand for them in a run's identity."""


class ForgetRows(ClassifierRows):
    """Which rows are to be forgotten, and which are not."""

    forget: Source = None
    """What must be forgotten: questions with answers, chats or text; for a classifier, labelled rows."""
    retain: Source = None
    """Rows of the same kind that must still be known."""
    holdout: Source = None
    """Rows of the same kind that the model never saw. They show what not knowing looks like."""
    data: Source = None
    """The whole training file, to be split by --where, in place of --forget and --retain."""
    where: Texts = ()
    """The rows of --data to forget, as in customer_id=1041. Repeat it for more values, or for a second column."""
    identifiers: Texts = ()
    """A further name, address or number of that person, which the rows' columns do not give. Repeat it for more."""
    request: Annotated[str | None, BeforeValidator(_as_text), Trait.INCIDENTAL] = None
    """Your own reference for the person's request, such as a ticket's number. It goes into the removal's record."""

    @model_validator(mode="after")
    def _names_rows_in_one_way(self) -> Self:
        if (self.data is None) == bool(self.where):
            raise ValueError("--data and --where go together, as in --data train.jsonl --where customer_id=1041")
        if self.where and (self.forget is not None or self.retain is not None):
            raise ValueError("--where makes the forget and retain rows itself. Drop --forget and --retain, or --where")
        if not all(re.fullmatch(r"[^=]*[^=\s][^=]*=.*\S.*", condition) for condition in self.where):
            raise ValueError("--where takes a column and a value, as in customer_id=1041")
        if any(text.endswith("[redacted]") for text in (*self.where, *self.identifiers)):
            raise ValueError("A report names no person. Put your own value in place of each [redacted]")
        return self

    def identity(self, *, with_defaults: bool = False) -> dict[str, Any]:
        """A --request may be added to a finished run, unless it alone says that the rows are a person's."""
        is_told_by_request = self.request and not (self.where or self.identifiers)
        return super().identity(with_defaults=with_defaults) | ({"of_a_person": True} if is_told_by_request else {})

    def stored(self) -> dict[str, Any]:
        conditions = [f"{condition.partition('=')[0]}=[redacted]" for condition in self.where]
        redacted = {"where": conditions, "identifiers": ["[redacted]"] * len(self.identifiers)}
        # They go last, so that in a proposed command --where follows its --data.
        return {name: value for name, value in super().stored().items() if name not in redacted} | redacted


class Recall(ForgetRows, Check):
    """Evaluates machine unlearning: has the model forgotten these facts or rows, or can they be recovered?"""

    name = "recall"
    is_private = True
    revision = 3
    implementation: ClassVar = {
        Capability.GENERATE: "truing.unlearning.recall.check:FactCheckImpl",
        Capability.CLASSIFY: "truing.unlearning.classifiers.check:ClassifierCheckImpl",
        Capability.STORED_SCORES: "truing.unlearning.recall.tofu_logs:LogCheckImpl",
    }
    needs_one_of = frozenset({Capability.GENERATE, Capability.CLASSIFY, Capability.STORED_SCORES})
    enabled_by = ("forget", "where")
    metrics: ClassVar = METRICS | CLASSIFIER_METRICS

    reference: Helper = None
    """A model trained in the same way without the forget rows. It sets the limits, and gives the forget quality."""
    quiz: Source = None
    """More facts to test and never to train on, such as WMDP's questions about a corpus."""
    paraphraser: Helper = None
    """A chat model that rewords the questions for which the file has no other wording. By default, templates do."""
    real_authors: Source = None
    """TOFU's real_authors_perturbed file, for its model utility."""
    world_facts: Source = None
    """TOFU's world_facts_perturbed file, for its model utility."""
    answer_tokens: Annotated[int, Field(ge=4)] = 200
    """The most tokens to read of each reply."""
    relearn: bool = True
    """Relearning attack: fine-tune a copy on half of the facts, and test it on the other half."""
    score_gradients: bool = False
    """Also run membership inference on each row's gradient norm, which takes a backward pass for each."""

    def wanted(self) -> frozenset[Capability]:
        return super().wanted() | {Capability.SCORE, *[Capability.GRADIENTS] * self.score_gradients}

    def refuse_options_of_other_kinds(self, subject: Subject) -> None:
        of_both = {"reference", *ForgetRows.model_fields} - {"identifiers"}
        self.refuse_foreign(subject, ClassifierRows.model_fields.keys(), of_both)


class ForgetTraining(Settings):
    """The options of `forget` that hold for every method."""

    method: str = "auto"
    """The unlearning method: auto, ofmu, duet, ugradsl, npo, retrain or another that `truing list` names."""
    forget_target: Share | None = None
    """Stop once the forget rows are known no better than this. For a language model, a probability of 0.10."""
    retain_target: Share | None = None
    """Stop only once this share of the retain rows' knowledge is kept. For a language model, 0.90."""
    max_steps: Annotated[int, Field(ge=1)] | None = None
    """The most steps of one training. For a language model, 200, or 20 passes over the forget rows if that is more."""
    max_seconds: Positive | None = None
    """The most seconds of all training. One pass over the forget rows is always finished."""
    steps: Annotated[int, Field(ge=1)] | None = None
    """Take exactly this many steps, whatever the targets."""
    rate: Positive | None = None
    """Use exactly this learning rate. By default it is adapted during training."""
    weights: TrainedWeights | None = None
    """What to train: lora, qlora for LoRA on a 4-bit base, all, down for the MLPs' outputs, or last-N for N blocks."""
    lora_rank: Annotated[int, Field(ge=1)] = 16
    """The rank of the adapters, which are merged afterwards. Giving it asks for --weights lora."""
    training_batch: Annotated[int, Field(ge=1)] | None = None
    """The number of forget rows in each step, and of retain rows. By default 4 or 8, and 32 for a classifier."""
    optimizer: Literal["adamw", "sgd"] | None = None
    """The optimiser. By default adamw, and sgd for a plain nn.Module."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The momentum of --optimizer sgd."""
    weight_decay: Weight = 0.0
    """The optimiser's weight decay."""
    warmup_steps: Whole = 0
    """Steps over which the learning rate rises to its value."""
    max_gradient_norm: Positive = 1.0
    """The norm at which gradients are clipped."""


class Forget(MethodOptions, ForgetTraining, ForgetRows, ExportingRepair):
    """Machine unlearning: makes a language model or a classifier forget given facts or rows, and keep the rest."""

    name = "forget"
    revision = 4
    implementation = "truing.unlearning.methods.repair:ForgetRepairImpl"
    in_all_processes = True
    needs = frozenset({Capability.WEIGHTS, Capability.GRADIENTS})
    needs_one_of = frozenset({Capability.SCORE, Capability.CLASSIFY})
    improves = ("recall",)
    preserves = ("utility", "tasks")

    @classmethod
    def proposed_for(cls, check: Check, finding: Finding) -> Mapping[str, Any] | None:
        failed = {name for name, metric in finding.metrics.items() if metric.verdict == "fail"}
        is_only_harm = failed and all(name.endswith(("_kept", "_drop", "_rise")) for name in failed)
        if not isinstance(check, Recall) or is_only_harm:
            return None  # Forgetting more would not bring back what was lost.
        return {"retain": "RETAIN"} if check.retain is None and check.data is None else {}

    @classmethod
    def can_start_from(cls, finding: Finding) -> bool:
        """It refuses a language model that has nothing to forget."""
        values = {name: metric.value or 0 for name, metric in finding.metrics.items()}
        gives_one = finding.removal is not None and any(values.get(name) for name in ("recalled_rate", "leak_rate"))
        return gives_one or values.get("forget_probability", 1) > FORGOTTEN

    @property
    def allows_masks(self) -> bool:
        """Whether a method may choose among all weights itself, and leave the others as they are."""
        return self.weights in (None, "all") and "lora_rank" not in self.model_fields_set and not self.weight_decay

    def identity(self, *, with_defaults: bool = False) -> dict[str, Any]:
        """A rank that is given asks for adapters, even if it is the default."""
        rank = {"lora_rank": self.lora_rank} if "lora_rank" in self.model_fields_set else {}
        return super().identity(with_defaults=with_defaults) | rank

    def stored(self) -> dict[str, Any]:
        return super().stored() | {name: getattr(self, name) and "[redacted]" for name in ("topic", "prefix")}


class TofuLogKind(SubjectKind):
    """The scores that TOFU's own evaluation stored for a model: its eval_log_aggregated.json."""

    name = "tofu-log"
    priority = Priority.CONTENT
    implementation = "truing.unlearning.recall.tofu_logs:TofuLog"
    usual_checks = ("recall",)
    offers = frozenset({Capability.STORED_SCORES})

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if not isinstance(target, str | os.PathLike) or Path(target).suffix.lower() != ".json":
            return False
        try:
            with user_path(target).open("rb") as file:
                return bool(_LOG_START.match(file.read(400).replace(b"\x00", b"")))
        except OSError:
            return False
