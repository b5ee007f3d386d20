"""A classifier's calibration data for pruning, and its layers' input activations."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from truing.compression.calibration import CalibrationStream, stopping_at
from truing.compression.settings import MIN_CALIBRATION_TOKENS, AnyCalibration
from truing.core.batches import in_batches
from truing.core.errors import InputError
from truing.core.fingerprints import item_id
from truing.core.scope import Scope
from truing.core.settings import source_name
from truing.core.wording import count
from truing.data import samples
from truing.data.documents import read_documents
from truing.data.labelled import Input, read_labelled
from truing.models.backends.protocols import Network
from truing.models.classifiers.inputs import TextFeed
from truing.models.classifiers.model import Classifier
from truing.models.nn.layers import find_blocks

_BATCH_SIZE = 16


@dataclass(frozen=True)
class _Row:
    id: str
    input: Input = field(compare=False, repr=False)
    lines: tuple[str, ...] = ()
    """Of a passage, the ids that its lines would have as labelled rows."""

    @property
    def text(self) -> str:
        return self.id


def _read_inputs(settings: AnyCalibration, model: Classifier, scope: Scope) -> tuple[list[Input], list[str], int]:
    """The inputs, their ids and their tokens. They are sampled by the seed, since files are often sorted by class."""
    is_text = isinstance(model.feed, TextFeed)
    if settings.calibration is None and not is_text:
        raise InputError(f"Pruning {model.name} takes some inputs like those it will see. Give them as --calibration.")
    rows = scope.read(
        "calibration", settings.calibration, partial(_read, settings, is_text), sample=samples.CALIBRATION
    )
    max_row_tokens = model.feed.context if isinstance(model.feed, TextFeed) else settings.calibration_tokens
    name, used, tokens = source_name(settings.calibration), [], 0
    for row in scope.shuffled(rows):
        if tokens >= settings.calibration_tokens:
            break
        if reason := model.feed.why_not(row.input):
            raise InputError(f"{name} cannot calibrate {model.name}: {reason}.")
        tokens += min(model.tokens(row.input), max_row_tokens)
        used.append(row)
    if tokens < MIN_CALIBRATION_TOKENS:
        raise InputError(
            f"{name} holds {count(len(used), 'row')}, which count as {count(tokens, 'token')}, and calibration needs "
            f"{MIN_CALIBRATION_TOKENS} or more. Give more rows."
        )
    scope.note(f"Calibrated on {len(used):,} of the {count(len(rows), 'row')} of {name or 'the bundled sample'}.")
    return [row.input for row in used], [key for row in used for key in (row.id, *row.lines)], tokens


def linear_blocks(model: Classifier, network: Network) -> Sequence[nn.Module]:
    """A transformer's blocks. A plain module has none, so each of its linear layers but the head stands for one."""
    if model.modality:
        found: list[nn.Module] = []
        with suppress(InputError):
            found = list(find_blocks(network))
    else:
        found = [layer.module for (layer,) in model.weight_groups(network) if layer.module]
    if not found:
        raise InputError(f"{model.name} has no linear layers before its head. Only magnitude prunes convolutions.")
    return found


class ClassifierCalibration:
    blocks = staticmethod(linear_blocks)

    def __init__(self, settings: AnyCalibration, model: Classifier, scope: Scope) -> None:
        self._inputs, self.texts, self.tokens = _read_inputs(settings, model, scope)
        self.extra_passes = len(linear_blocks(model, model.skeleton)) / 2

    def stream(self, model: Classifier, *_: object) -> CalibrationStream:
        return ClassifierStream(model, self._inputs)


class ClassifierStream(CalibrationStream):
    """A classifier's rows differ in length and in mask, so each block takes a pass from the input up to it."""

    def __init__(self, model: Classifier, inputs: Sequence[Input]) -> None:
        self._model = model
        size = 1 if model.modality == "text" else _BATCH_SIZE  # So that no padding is measured.
        self._batches = in_batches(inputs, size)
        self.states = torch.arange(len(self._batches))
        # A plain module may run its layers in any order, so its passes go to the end.
        self._following = dict(pairwise(linear_blocks(model, model.network))) if model.modality else {}

    def advance(self, block: nn.Module) -> None:
        pass

    def _forward(self, block: nn.Module, state: torch.Tensor) -> torch.Tensor:
        with self._model.reading() as network, stopping_at(self._following.get(block)):
            self._model.forward(network, self._batches[int(state)])
        return state


def _read(settings: AnyCalibration, is_text: bool, source: Any) -> list[_Row]:
    """Labelled rows, whose labels go unused; or for a model that reads text, any text."""
    try:
        return [_Row(row.key, row.input) for row in read_labelled(source, settings.label, settings.inputs)]
    except InputError:
        if is_text:
            with suppress(InputError):
                texts = [document.text.strip() for document in read_documents(source)]
                return [
                    _Row(item_id(text), text, tuple(item_id(one.strip()) for one in text.splitlines()))
                    for text in texts
                ]
        raise
