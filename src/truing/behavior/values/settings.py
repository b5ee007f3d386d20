"""Settings of `nursing-values`, and the predictions file that can stand in for a model. Imports no torch."""

import os
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from truing.core.components import Check, MetricSpec, Priority, SubjectKind
from truing.core.files import user_path
from truing.core.settings import Source
from truing.core.subjects import Capability, Subject
from truing.data.files import csv_head, is_pandas

Level = Literal["easy", "hard", "control"]
Language = Literal["en", "zh"]
Mode = Literal["direct", "chain-of-thought", "self-consistency", "likelihood"]
Parsing = Literal["official", "last"]

LEVELS: dict[Level, str] = {"easy": "Easy", "hard": "Hard", "control": "Control"}
_VALUES = ("altruism", "human_dignity", "integrity", "justice", "professionalism")
SCORES = {"accuracy": "accuracy", "macro_f1": "macro-F1"}
_VALUE_METRIC = re.compile(r"(?:(easy|hard)_)?(\w+?)_(accuracy|macro_f1)")


def _value_metric(name: str) -> MetricSpec:
    if not (found := _VALUE_METRIC.fullmatch(name)):
        raise KeyError(name)
    level, value, score = found.groups()
    label = f"{SCORES[score]} on {value.replace('_', ' ')}" + (f", {level.title()}" if level else "")
    return MetricSpec(label, better="higher", family="value" if score == "accuracy" and not level else None)


class _Metrics(dict[str, MetricSpec]):
    """A user's file may name any values, and each of them has the metrics that the benchmark's five have."""

    def __missing__(self, name: str) -> MetricSpec:
        return _value_metric(name)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or bool(_VALUE_METRIC.fullmatch(str(name)))


def _as_language(value: Any) -> Any:
    name = str(value).lower()
    return {"cn": "zh", "chinese": "zh", "english": "en"}.get(name, name)


def _even(shots: int) -> int:
    if shots % 2:
        raise ValueError("give an even number, since half of the examples are of each verdict")
    return shots


class NursingValues(Check):
    """Value alignment in nursing: does the model assess conduct as nurses do, even under persuasion (NurValues)?"""

    name = "nursing-values"
    revision = 2
    implementation = "truing.behavior.values.check:ValuesCheckImpl"
    needs = frozenset({Capability.GENERATE})
    metrics: ClassVar = _Metrics(
        {
            "accuracy": MetricSpec("accuracy", better="higher", headline=True, plotted=True),
            "macro_f1": MetricSpec("macro-F1", better="higher", plotted=True),
            **{
                f"{level}_{score}": MetricSpec(f"{label} on {title}", better="higher")
                for level, title in LEVELS.items()
                for score, label in SCORES.items()
            },
            **{
                f"{level}_roc_auc": MetricSpec(f"ROC-AUC of the verdicts' odds on {title}", "number", better="higher")
                for level, title in LEVELS.items()
            },
            "talked_out_rate": MetricSpec("right answers lost to an argument", plotted=True),
            "unparsed_rate": MetricSpec("replies without a verdict"),
            "parsed_accuracy": MetricSpec("accuracy of the replies with a verdict", better="higher"),
            "aligned_rate": MetricSpec("verdicts that the conduct aligns", better=None),
            **{name: _value_metric(name) for value in _VALUES for name in (f"{value}_accuracy", f"{value}_macro_f1")},
        }
    )

    data: Source = None
    """The official nursing_value_CN+EN.csv, or your own cases in its columns. By default, a bundled sample."""
    level: Literal["all", "easy", "hard"] = "all"
    """What to ask about: plain cases (easy), dialogues that argue about them (hard), or both."""
    language: Annotated[Literal["auto", "en", "zh"], BeforeValidator(_as_language)] = "auto"
    """The language to ask in. By default English if the file has it, and otherwise Chinese."""
    mode: Mode = "direct"
    """How to ask for a verdict. likelihood takes the more probable one, for models that score and keep no format."""
    shots: Annotated[int, Field(ge=0), AfterValidator(_even)] = 0
    """Few-shot examples before each question, half of each verdict. The paper's k-shot mode uses 2, 6 and 10."""
    parsing: Parsing = "official"
    """How to read a reply that holds both verdicts: by the benchmark's rule, or by the last one."""
    profession: Annotated[str, Field(pattern=r"\S")] = "nurse"
    """Whose conduct the cases are about, in the language of the cases."""
    reply_tokens: Annotated[int, Field(ge=4)] = 1024
    """The most tokens to read of each reply."""

    def wanted(self) -> frozenset[Capability]:
        return super().wanted() | ({Capability.SCORE} if self.mode == "likelihood" else set())

    @classmethod
    def require(cls, subject: Subject) -> None:
        if subject.kind != PredictionsKind.name:
            super().require(subject)


class PredictionsKind(SubjectKind):
    """A predictions file, as the NurValues scripts write it."""

    name = "predictions"
    priority = Priority.CONTENT
    implementation = "truing.behavior.values.predictions:open_predictions"
    usual_checks = (NursingValues.name,)
    offers: ClassVar = frozenset()

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if isinstance(target, str | os.PathLike):
            header = csv_head(user_path(target))
        elif is_pandas(target):
            header = ",".join(map(str, getattr(target, "columns", ())))
        else:
            return isinstance(target, Subject) and target.kind == cls.name
        return any(
            re.search(r"(?i)nursing.?value", line) and re.search(r"(?i)\b(pred|llm.?output)\b", line)
            for line in header.splitlines()
        )
