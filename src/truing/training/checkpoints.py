"""The state of a training run in one safetensors file: trained weights, optimiser moments and the losses so far."""

import time
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from truing.core.files import replacing

# Saving follows every step, unless that would take more than a tenth of the time, as with large full weights.
_TRAINING_PER_SAVING = 10


class Checkpoint:
    def __init__(
        self, path: Path | None, parameters: Mapping[str, torch.Tensor], optimizer: torch.optim.Optimizer
    ) -> None:
        self._path = path
        self._parameters = parameters
        self._optimizer = optimizer
        self._next_due = 0.0

    def restore(self) -> list[float]:
        """Loads the last checkpoint, if there is one, and returns the losses of the steps that it covers."""
        if self._path is None or not self._path.exists():
            return []
        saved = load_file(self._path)
        moments: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in saved.items():
            kind, _, name = key.partition("/")
            if kind == "weight":
                self._parameters[name].detach().copy_(tensor)
            elif kind.isdigit():
                moments.setdefault(int(kind), {})[name] = tensor.clone()
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        return saved["losses"].tolist()

    def save(self, losses: list[float], *, final: bool) -> None:
        start = time.monotonic()
        if self._path is None or (start < self._next_due and not final):
            return
        tensors = {f"weight/{name}": parameter.detach() for name, parameter in self._parameters.items()}
        for index, moments in ({} if final else self._optimizer.state_dict()["state"]).items():
            tensors |= {f"{index}/{name}": tensor for name, tensor in moments.items()}
        tensors["losses"] = torch.tensor(losses, dtype=torch.float64)
        with replacing(self._path) as partial:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial)
        self._next_due = start + (time.monotonic() - start) * (1 + _TRAINING_PER_SAVING)
