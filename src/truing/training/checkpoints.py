"""The state of a training run in safetensors: trained weights, optimiser moments and the losses so far.

Under FSDP each process writes its shards to a file of its own, and the main file, which is written last, names those.
`torch.distributed.checkpoint` would keep that list in a pickle.
"""

import glob
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from truing.core import distributed, progress
from truing.core.files import replacing
from truing.models.nn.data_parallel import is_shard
from truing.training.sharding import shard_like

# Saving follows every step, unless that would take more than a tenth of the time, as with large full weights.
TRAINING_PER_SAVING = 10
_BYTES_PER_SECOND = 2**28  # Until a first save has been timed.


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
        size = sum(parameter.nbytes for parameter in parameters.values()) * (1 + 2 * len(optimizers))
        self._next_due = time.monotonic() + TRAINING_PER_SAVING * (size // _BYTES_PER_SECOND)

    def restore(self) -> tuple[list[float], bool]:
        """Loads the last checkpoint, if any. Returns the losses of its steps, and whether it is final."""
        if self._path is None or not is_whole(self._path):
            return [], False
        saved = load_file(self._path)
        files = self._shard_files(self._path, *saved["shards"].tolist()) if "shards" in saved else []
        if not all(map(is_whole, files)):
            return [], False
        moments: list[dict[int, dict[str, torch.Tensor]]] = [defaultdict(dict) for _ in self._optimizers]
        owners = [[one for group in each.param_groups for one in group["params"]] for each in self._optimizers]
        shards = [load_file(file) for file in files]  # They are mapped, and read one tensor at a time.
        joined = ((key, torch.cat([part[key] for part in shards])) for key in (shards[0] if shards else ()))
        for key, tensor in chain(saved.items(), joined):
            kind, _, name = key.partition("/")
            if kind == "weight":
                self._parameters[name].detach().copy_(shard_like(self._parameters[name], tensor))
            elif kind == "state":
                self._state[name] = tensor.clone()
            elif kind == "moment":
                which, index, moment = name.split("/")
                moments[int(which)][int(index)][moment] = shard_like(owners[int(which)][int(index)], tensor).clone()
        for optimizer, state in zip(self._optimizers, moments, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
        return saved["losses"].tolist(), bool(saved["final"])

    def save(self, losses: list[float], *, final: bool) -> None:
        """What any number of processes has saved serves any other number."""
        path, start = self._path, time.monotonic()
        if path is None or not distributed.broadcast("saving a checkpoint", final or start >= self._next_due):
            return
        tensors: dict[str, Any] = {f"weight/{name}": parameter.detach() for name, parameter in self._parameters.items()}
        tensors |= {f"state/{name}": tensor for name, tensor in self._state.items()}
        for which, optimizer in enumerate(() if final else self._optimizers):
            for index, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"moment/{which}/{index}/{name}": tensor for name, tensor in moments.items()}
        tensors |= {"losses": torch.tensor(losses, dtype=torch.float64), "final": torch.tensor(final)}
        files: list[Path] = []
        if shards := {key: tensors.pop(key).to_local() for key in list(tensors) if is_shard(tensors[key])}:
            version = [len(losses), int(final), distributed.world_size()]
            tensors["shards"], files = torch.tensor(version), self._shard_files(path, *version)
            distributed.all_gather("saving the shards", lambda: _write(shards, files[distributed.rank()]))

        def finish() -> None:
            _write(tensors, path)
            for stale in set(path.parent.glob(f"{glob.escape(path.name)}.*.shard")) - set(files):
                stale.unlink()

        distributed.on_main_process("saving a checkpoint", finish)
        self._next_due = start + (time.monotonic() - start) * (1 + TRAINING_PER_SAVING)

    @staticmethod
    def _shard_files(path: Path, steps: int, final: int, size: int) -> list[Path]:
        return [path.with_name(f"{path.name}.{steps}-{final}.{rank}-of-{size}.shard") for rank in range(size)]


def _write(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    with replacing(path) as partial:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial)
