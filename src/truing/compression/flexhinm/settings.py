"""Settings of FlexHiNM (hierarchical N:M) pruning, as a step and as a method of `prune`. Imports no torch."""

from fractions import Fraction
from typing import Annotated, Literal

from pydantic import Field

from truing.compression.sparsity import Sparsity
from truing.core.settings import Settings, Source


class FlexHinmOptions(Settings):
    tile_rows: Annotated[int, Field(ge=1, le=4096)] = 64
    """For flexhinm: the rows that share one choice of columns. Fewer keep more of what matters, in a larger file."""
    regions: Literal["flexible", "hinm", "vectors"] = "flexible"
    """For flexhinm: flexible searches how many columns are dense, 2:4 or empty; hinm has none dense; vectors no 2:4."""
    importance: Literal["activation", "magnitude", "obs"] = "activation"
    """For flexhinm: score a weight as Wanda does, by its size with no calibration, or to second order."""
    permute: bool = True
    """For flexhinm: regroup the rows into tiles, and each tile's columns into fours, so that less is lost."""
    update: bool | None = None
    """For flexhinm: adjust the kept weights as SparseGPT does. On by default in calibrated one-shot pruning."""

    def refuse_impossible(self, sparsity: Sparsity) -> None:
        if sparsity.group:
            raise ValueError(f"flexhinm places its own 2:4 groups, so give it a share such as 50%, and not {sparsity}")
        if not sparsity.share:
            raise ValueError("flexhinm would prune nothing at 0%. Give a share such as 50%")
        if self.regions == "hinm" and sparsity.share < Fraction(1, 2):
            raise ValueError(
                f"--regions hinm keeps no vector dense, so it drops at least 50% and cannot stop at {sparsity}. "
                "Raise the sparsity, or use --regions flexible"
            )


class GradualOptions(Settings):
    gradual: bool = False
    """For flexhinm: raise the sparsity in stages, and train on --data after each."""
    data: Source = None
    """For --gradual: what to train on. Text or any fine-tuning format; for a classifier, labelled rows."""
    masks: Literal["learned", "greedy"] = "learned"
    """For --gradual: learn which two of each four weights stay, or keep the most important."""
    steps: Annotated[int, Field(ge=1)] = 100
    """For --gradual: optimiser steps in each stage."""
    rate: Annotated[float, Field(gt=0)] | None = None
    """For --gradual: the learning rate. By default 0.064 divided by the model's width, which is about 2e-5 at 7B."""
    training_batch: Annotated[int, Field(ge=1)] | None = None
    """For --gradual: rows in each step. By default 8, and 32 for a classifier."""
