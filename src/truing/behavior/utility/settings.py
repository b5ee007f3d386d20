"""Settings of `utility`. Imports no torch."""

from typing import Annotated, ClassVar

from pydantic import Field

from truing.core.components import Check, MetricSpec
from truing.core.settings import Source
from truing.core.subjects import Capability
from truing.models.classifiers.settings import LabelledTest


class Utility(LabelledTest, Check):
    """Is the model still useful? Measures perplexity on text, and accuracy on multiple choice or labelled rows."""

    name = "utility"
    reuses_results = True
    implementation: ClassVar = {
        Capability.SCORE: "truing.behavior.utility.check:TextCheckImpl",
        Capability.UNMASK: "truing.behavior.utility.check:TextCheckImpl",
        Capability.CLASSIFY: "truing.behavior.utility.accuracy:AccuracyCheckImpl",
    }
    needs_one_of = frozenset({Capability.SCORE, Capability.UNMASK, Capability.CLASSIFY})
    metrics: ClassVar = {
        "loss": MetricSpec("loss per token", "number", headline=True),
        "perplexity": MetricSpec("perplexity", "number", plotted=True),
        "bits_per_byte": MetricSpec("bits per byte", "number"),
        "accuracy": MetricSpec("accuracy", better="higher", plotted=True),
        "normalized_accuracy": MetricSpec("accuracy, corrected for length", better="higher"),
        "cross_entropy": MetricSpec("the labels' cross-entropy", "number", headline=True),
        "loss_rise": MetricSpec("the relative rise in loss", "share_change", plotted=True),
        "accuracy_drop": MetricSpec("the drop in accuracy", "share_change"),
    }

    text: Source = None
    """Text to measure loss on: a plain file or any fine-tuning format. With no file at all, bundled samples."""
    choices: Source = None
    """Multiple-choice questions, as CSV, JSON or JSON Lines."""
    window: Annotated[int, Field(ge=8)] = 512
    """The most tokens of plain text that are scored as one sequence."""
