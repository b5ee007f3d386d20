"""Settings of the `batching` check. Imports no torch."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from truing.core.components import Check, MetricSpec
from truing.core.settings import Bytes, Source, Trait, comma_separated
from truing.core.subjects import Capability

ALL = -1
"""Every training node, or every neighbour. PyG's loaders spell it so too."""


def _as_sizes(value: Any) -> tuple[int, ...]:
    words = [word for part in comma_separated(value) for word in part.lower().split()]
    if not words or not all(re.fullmatch(r"all|-1|[1-9][0-9]*", word) for word in words):
        raise ValueError("give whole numbers from 1, or all, separated by commas")
    sizes = {ALL if word == "all" else int(word) for word in words}
    return tuple(sorted(sizes, key=lambda size: (size == ALL, size)))


Sizes = Annotated[tuple[int, ...], BeforeValidator(_as_sizes)]
Count = Annotated[int, Field(ge=1)]


class Batching(Check):
    """Should a graph neural network train on the full graph or on mini-batches, with which batch size and fan-out?"""

    name = "batching"
    revision = 2
    implementation = "truing.graphs.check:BatchingCheckImpl"
    in_all_processes = False  # It compares times, which must come from one device that does nothing else.
    needs = frozenset({Capability.GRAPH})
    metrics: ClassVar = {
        "batch_size": MetricSpec("recommended batch size", "number", better=None),
        "fan_out": MetricSpec("recommended fan-out, or -1 for all neighbours", "number", better=None),
        "test_accuracy": MetricSpec("test accuracy of the recommended setting", better="higher", headline=True),
        "validation_accuracy": MetricSpec("its validation accuracy", better="higher"),
        "iterations_to_accuracy": MetricSpec("its steps to the target accuracy", "number"),
        "iterations_to_loss": MetricSpec("its steps to the target loss", "number"),
        "peak_memory": MetricSpec("its peak memory in MB", "number"),
        "structure_score": MetricSpec("its structure score", "number"),
        "gain_over_full_graph": MetricSpec("its test accuracy less the full graph's", "share_change", "higher"),
        "target_accuracy": MetricSpec("target validation accuracy", better=None),
        "target_loss": MetricSpec("target training loss", "number", better=None),
        "tied_settings": MetricSpec("settings that are not clearly less accurate than the best", "number", better=None),
        "batch_size_exponent": MetricSpec("growth of the steps to loss with batch size", "number", better=None),
        "fan_out_exponent": MetricSpec("growth of the steps to loss with fan-out", "number", better=None),
        "gap_correlation": MetricSpec(
            "rank correlation of structure score and gap, by batch size", "number", better=None
        ),
    }

    memory: Bytes | None = None
    """For a graph: the most memory that a training step may take, as in 500MB or 8GB."""
    batch_sizes: Sizes = ()
    """The numbers of training nodes in a step to try, as in 64,256,all. By default, all and three smaller sizes."""
    fan_outs: Sizes = ()
    """The numbers of neighbours to try sampling for each node at each hop. By default 2,5,15,all."""
    network: Literal["sage", "gcn", "gat"] = "sage"
    """The graph network to train: PyG's GraphSAGE, GCN or GAT."""
    module: Annotated[Source, Trait.NOT_IN_CONFIG] = None
    """A network of your own, as FILE.py:NAME. That file is run, and NAME(features, classes) gives the module."""
    layers: Annotated[int, Field(ge=1, le=16)] | None = None
    """The graph network's number of layers, and so of hops. By default 2, or the PyG layers of your --module."""
    hidden: Count = 64
    """The graph network's hidden size."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The graph network's dropout probability."""
    loss: Literal["cross-entropy", "mse"] = "cross-entropy"
    """The graph network's training loss. MSE is against one-hot labels."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """The graph network's optimiser: Adam, or SGD without momentum."""
    rate: Annotated[float, Field(gt=0)] = 0.01
    """The learning rate, which is the same for every batch size and fan-out."""
    steps: Count = 300
    """The most optimiser steps of one training run. It ends sooner once validation has stopped improving."""
    seeds: Count = 3
    """How many times to train each setting of batch size and fan-out."""
    target_accuracy: Annotated[float, Field(gt=0, le=1)] | None = None
    """The validation accuracy to reach, as a share. By default, one that the leading settings all reach."""
    target_loss: Annotated[float, Field(gt=0)] | None = None
    """The training loss to reach. By default, one that the leading settings all reach."""
    balanced: bool | None = None
    """Whether every accuracy is balanced accuracy, the mean recall of the classes. By default, if one class has 80%."""
    tolerance: Annotated[float, Field(ge=0, le=0.5)] = 0.01
    """The validation accuracy, as a share, that a cheaper setting may give up."""
    early_stopping: bool = True
    """End a run on a plateau, and drop a hopeless setting after its first seed."""
    device: Annotated[str, Trait.INCIDENTAL] = "auto"
    """Where to run: cpu, cuda or cuda:N. By default, the best one present."""

    @model_validator(mode="after")
    def _every_option_has_an_effect(self) -> Self:
        if self.module is not None:
            if idle := [name for name in ("network", "hidden", "dropout") if name in self.model_fields_set]:
                raise ValueError(f"--{idle[0]} shapes a network of PyG, and --module gives your own. Drop one")
        elif self.layers == 1:
            self.refuse_idle(["hidden", "dropout"], "a network with --layers 2 or more")
        return self
