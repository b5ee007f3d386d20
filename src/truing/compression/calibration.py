"""Calibration data for pruning, and its activations, computed one block at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from truing.compression.settings import MIN_CALIBRATION_TOKENS, Calibration
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.settings import source_name
from truing.data import samples
from truing.data.documents import read_documents
from truing.models.backends.protocols import Network
from truing.models.language.model import LanguageModel
from truing.models.nn.hooks import hooked, main_output
from truing.models.nn.layers import Matrix, find_blocks

_WINDOW = 256
Statistic = Callable[[torch.Tensor], torch.Tensor]


class TextCalibration:
    extra_passes = 0.0

    def __init__(self, settings: Calibration, model: LanguageModel, scope: Scope) -> None:
        self._windows, self.texts = calibration_windows(settings, model, scope)
        self.tokens = self._windows.numel()

    @staticmethod
    def blocks(_: LanguageModel, network: Network) -> Iterable[nn.Module]:
        return find_blocks(network)

    def stream(
        self, model: LanguageModel, states: torch.Tensor | None, first_tokens: Sequence[int]
    ) -> "CalibrationStream":
        """The calibration stream, resumed from `states` if a run was killed."""
        tokens = torch.cat([self._windows.new_tensor(first_tokens), self._windows.flatten()])
        stream = CalibrationStream(model.network, tokens[: self.tokens].view_as(self._windows))
        stream.states = stream.states if states is None else states
        return stream


def calibration_windows(settings: Calibration, model: LanguageModel, scope: Scope) -> tuple[torch.Tensor, list[str]]:
    """Rows of equal length from the start of the text, so that no padding is measured; and the texts that they use."""
    documents = scope.read("calibration", settings.calibration, read_documents, sample=samples.CALIBRATION)
    encoder = model.encoder
    stream: list[int] = []
    used = []
    for document in documents:
        if len(stream) >= settings.calibration_tokens:
            break
        stream += [token for part in encoder.document(document, _WINDOW) for token in part.ids]
        used.append(document.text)
    if len(stream) < MIN_CALIBRATION_TOKENS:
        raise InputError(
            f"{source_name(settings.calibration)} holds {len(stream)} tokens, and calibration needs "
            f"{MIN_CALIBRATION_TOKENS} or more. Give more text: a few thousand tokens work well."
        )
    width = min(_WINDOW, encoder.context)
    rows = min(len(stream), settings.calibration_tokens) // width
    more = " (--calibration-tokens takes more)" if len(used) < len(documents) else ""
    name = source_name(settings.calibration) or "the bundled sample"
    scope.note(f"Calibrated on the first {rows * width:,} tokens of {name}{more}.")
    return torch.tensor(stream[: rows * width]).view(rows, width), used


def input_squares(inputs: torch.Tensor) -> torch.Tensor:
    return inputs.square().sum(0)


def input_gram(inputs: torch.Tensor) -> torch.Tensor:
    return inputs.T @ inputs


class _StopForward(Exception):
    pass


@contextmanager
def stopping_at(block: nn.Module | None) -> Iterator[None]:
    """Ends a forward pass where it enters `block`. With None, the pass runs to its end."""

    def stop(*_: Any) -> None:
        raise _StopForward

    with hooked(calls={} if block is None else {block: stop}), suppress(_StopForward):
        yield


class CalibrationStream:
    """The calibration rows' hidden states at the input of one block. They wait on the CPU between blocks.

    Gemma 4's blocks also read each row's own embeddings and earlier keys. There each takes a pass from the input.
    """

    def __init__(self, network: Network, windows: torch.Tensor) -> None:
        self._network, self._windows, self._device = network, windows, network.device
        self._calls: dict[nn.Module, tuple[tuple[Any, ...], dict[str, Any]]] = {}
        blocks = find_blocks(network)

        def record(block: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            self._calls[block] = (arguments[1:], _without_states(keywords))

        # Masks and rotary angles differ between blocks, but not between rows of one length: one pass records them.
        with hooked(calls={block: partial(record, block) for block in blocks}):
            network(input_ids=windows[:1].to(self._device), use_cache=False)
        entering: list[torch.Tensor] = []
        self._following = dict(pairwise(blocks))
        self._needs_full_pass = bool(getattr(network.config.get_text_config(), "num_kv_shared_layers", 0))

        def enter(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            entering.append((arguments[0] if arguments else keywords["hidden_states"]).cpu())
            self._needs_full_pass |= not _same((arguments[1:], _without_states(keywords)), self._calls[blocks[0]])

        for window in windows:
            with hooked(calls={blocks[0]: enter}), stopping_at(blocks[0]):
                network(input_ids=window[None].to(self._device), use_cache=False)
        self.states = torch.arange(len(windows)) if self._needs_full_pass else torch.cat(entering)

    def gather(self, block: nn.Module, layers: Sequence[Matrix], statistic: Statistic) -> dict[str, torch.Tensor]:
        """For each layer, the statistic of its inputs, summed over all rows in float32."""
        sums: dict[str, torch.Tensor] = {}
        latest: list[torch.Tensor] = []

        def add(name: str, arguments: tuple[Any, ...], _: dict[str, Any]) -> None:
            if not latest or latest[0] is not arguments[0]:  # Query, key and value layers read the same tensor.
                latest[:] = arguments[0], statistic(arguments[0].flatten(0, -2).float())
            sums[name] = sums[name].add_(latest[1]) if name in sums else latest[1].clone()

        with hooked(calls={layer.module: partial(add, layer.name) for layer in layers if layer.module}):
            for state in self.states:
                self._forward(block, state)
        return sums

    def advance(self, block: nn.Module) -> None:
        for state in () if self._needs_full_pass else self.states:
            state.copy_(self._forward(block, state))

    def _forward(self, block: nn.Module, state: torch.Tensor) -> torch.Tensor:
        if self._needs_full_pass:
            with stopping_at(self._following.get(block)):
                self._network(input_ids=self._windows[int(state)][None].to(self._device), use_cache=False)
            return state
        arguments, keywords = self._calls[block]
        return main_output(block(state[None].to(self._device), *arguments, **keywords))[0]


def _without_states(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name != "hidden_states"}


def _same(first: Any, second: Any) -> bool:
    """Whether two nests of arguments hold equal tensors."""
    if isinstance(first, torch.Tensor):
        return torch.equal(first, second)
    if isinstance(first, dict):
        return all(_same(value, second.get(name)) for name, value in first.items())
    return not isinstance(first, tuple | list) or all(map(_same, first, second))
