"""The state of a training run in one safetensors file: trained weights, optimiser moments and the losses so far."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from truing.core import distributed, progress
from truing.core.files import replacing

# Saving follows every step, unless that would take more than a tenth of the time, as with large full weights.
TRAINING_PER_SAVING = 10


def is_whole(checkpoint: Path) -> bool:
    """One that a copy or a crash has cut short counts as absent, so its work is done again."""
    try:
        with safe_open(checkpoint, "pt"):
            return True
    except FileNotFoundError:
        return False
    except SafetensorError:
        progress.say(f"{checkpoint} is damaged, so its work is done again.")
        return False


class Checkpoint:
    def __init__(
        self,
        path: Path | None,
        parameters: Mapping[str, torch.Tensor],
        optimizers: Sequence[torch.optim.Optimizer],
        state: dict[str, torch.Tensor],
    ) -> None:
        self._path = path
        self._parameters = parameters
        self._optimizers = optimizers
        self._state = state
        self._next_due = 0.0

    def restore(self) -> tuple[list[float], bool]:
        """Loads the last checkpoint, if any. Returns the losses of its steps, and whether it is final."""
        if self._path is None or not is_whole(self._path):
            return [], False
        saved = load_file(self._path)
        moments: list[dict[int, dict[str, torch.Tensor]]] = [defaultdict(dict) for _ in self._optimizers]
        for key, tensor in saved.items():
            kind, _, name = key.partition("/")
            if kind == "weight":
                self._parameters[name].detach().copy_(tensor)
            elif kind == "state":
                self._state[name] = tensor.clone()
            elif kind == "moment":
                which, index, moment = name.split("/")
                moments[int(which)][int(index)][moment] = tensor.clone()
        for optimizer, state in zip(self._optimizers, moments, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
        return saved["losses"].tolist(), bool(saved["final"])

    def save(self, losses: list[float], *, final: bool) -> None:
        """All processes hold the same state, so the first one's serves any number of them."""
        distributed.on_main_process("saving a checkpoint", lambda: self._save(losses, final))

    def _save(self, losses: list[float], final: bool) -> None:
        start = time.monotonic()
        if self._path is None or (start < self._next_due and not final):
            return
        tensors = {f"weight/{name}": parameter.detach() for name, parameter in self._parameters.items()}
        tensors |= {f"state/{name}": tensor for name, tensor in self._state.items()}
        for which, optimizer in enumerate(() if final else self._optimizers):
            for index, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"moment/{which}/{index}/{name}": tensor for name, tensor in moments.items()}
        tensors |= {"losses": torch.tensor(losses, dtype=torch.float64), "final": torch.tensor(final)}
        with replacing(self._path) as partial:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial)
        self._next_due = start + (time.monotonic() - start) * (1 + TRAINING_PER_SAVING)
