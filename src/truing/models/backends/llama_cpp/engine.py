"""The llama.cpp backend's engine."""

import math
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any

import torch
from torch import nn

from truing.core import launch
from truing.core.batches import in_batches
from truing.core.errors import InputError
from truing.core.fingerprints import FileWatcher
from truing.core.subjects import Work
from truing.models.backends import decoding
from truing.models.backends.llama_cpp.batches import Row, groups, levels
from truing.models.backends.llama_cpp.process import Worker
from truing.models.backends.llama_cpp.tokenizer import GgufTokenizer
from truing.models.backends.logits import LogitsEngine, LogitsPass
from truing.models.backends.protocols import Generation, GenerationRequest
from truing.models.nn.devices import estimate_seconds
from truing.models.ref import ModelRef
from truing.models.sources.files import ModelSource
from truing.models.text.tokenization import Tokens, shared_length

# Of the key-value cache. Its sequences share it, and attention gets slower as it grows. From 4,096 on, llama.cpp would
# also give Phi its long rotary scaling.
_CELLS = 3840
_CELLS_TO_READ = 1000  # Reading fills its batches with few sequences too.
_SEQUENCES = 96
_TOKENS_PER_PASS = 512
_NO_STATED_CONTEXT = 4096
_CPU = torch.device("cpu")
_COST_OF_GENERATING = 2


class LlamaCppEngine(LogitsEngine):
    name = "llama.cpp"
    revision = 2
    stops_at_end_of_turn = True
    tokenizer: GgufTokenizer

    def __init__(self, source: ModelSource, device: str) -> None:
        self.ref, self._source, self._file = ModelRef(source), source, source.gguf_file
        self._watcher, self._worker = FileWatcher(), Worker(self._file.parts[0], source.name)
        self.tokenizer = GgufTokenizer(self._worker, self._file.chat_templates)
        self.context = self._file.setting("context_length") or _NO_STATED_CONTEXT
        self._placement = _placement(device, has_gpu=self._worker.call("has_gpu"))

    @property
    def vocabulary_size(self) -> int:
        return len(self.tokenizer)

    def load(self) -> None:
        self._watcher.refuse_changes(self._source.files)
        self._worker.call("load", **self._placement)
        self.is_loaded = True

    def release(self) -> None:
        if self.is_loaded and self._worker.is_running:
            self._worker.call("release")
        self.is_loaded = False

    def fingerprint(self) -> str:
        self._watcher.refuse_changes(self._source.files)
        return super().fingerprint()

    def describe(self) -> dict[str, Any]:
        return self._source.describe() | {
            "engine_version": f"llama-cpp-python {metadata.version('llama-cpp-python')}",
            "architecture": self._file.architecture,
            "parameters": self._file.parameters,
            "device": "gpu" if self._placement["n_gpu_layers"] else "cpu",
        }

    def seconds(self, work: Work) -> float:
        work = Work(work.read_tokens, _COST_OF_GENERATING * work.written_tokens)
        return estimate_seconds(work, self._file.parameters, _CPU, torch.float32)

    def end_tokens(self) -> Sequence[int]:
        return self.tokenizer.end_tokens

    def generate(self, request: GenerationRequest) -> list[Generation]:
        return decoding.generate(request, self._decode)

    def logits(self, sequences: Sequence[Tokens], *, hidden: bool = False) -> Iterator[LogitsPass]:
        rows = [sequence.ids[: sequence.scored[-1]] for sequence in sequences]
        common = shared_length(min(rows), max(rows)) if rows else 0  # Each group reads it again.
        for group, cells in groups(rows, [0] * len(rows), min(_CELLS, _CELLS_TO_READ + 3 * common), _SEQUENCES):
            slots = [{at - 1: slot for slot, at in enumerate(sequences[index].scored)} for index in group]
            for found in self._read([rows[index] for index in group], slots, cells, hidden=hidden):
                yield found._replace(sequences=[group[member] for member in found.sequences])

    def output_layer(self) -> tuple[nn.Linear, float | None]:
        tensors = self._file.tensors
        weight = torch.from_numpy(tensors.get("output.weight", tensors["token_embd.weight"]).rows())
        layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(weight, requires_grad=False)
        if "output.bias" in tensors:
            layer.bias = nn.Parameter(torch.from_numpy(tensors["output.bias"].rows()[0]), requires_grad=False)
        return layer, self._file.setting("final_logit_softcapping")

    def _decode(self, prompts: Sequence[Row], generations: Sequence[Generation], choose: decoding.Choose) -> None:
        for group, cells in groups(prompts, [one.remaining for one in generations], _CELLS, _SEQUENCES):
            rows, own = [prompts[index] for index in group], [generations[index] for index in group]
            for found in self._read(rows, [{len(row) - 1: 0} for row in rows], cells):
                choose(found.logits[[*found.rows]], [own[member] for member in found.sequences])
            step = 0
            while members := [member for member, one in enumerate(own) if one.is_open]:
                entries = [(own[member].tokens[-1], len(rows[member]) + step, member, True) for member in members]
                choose(self._forward(entries)[0], [own[member] for member in members])
                step += 1

    def _read(
        self, rows: Sequence[Row], slots: Sequence[dict[int, int]], cells: int, *, hidden: bool = False
    ) -> Iterator[LogitsPass]:
        """Reads sorted rows into a new context. `slots` has each row's positions whose logits are wanted."""
        if (largest := max(map(max, rows))) >= self.vocabulary_size:
            raise InputError(f"{self._source.name} has no token {largest:,}. Convert it with its own tokenizer.")
        if not self._worker.is_running:  # It has crashed, or was interrupted.
            self.load()
        threads = torch.get_num_threads()
        sizes = {"n_ctx": max(cells + 1, len(rows)), "n_batch": _TOKENS_PER_PASS, "n_ubatch": _TOKENS_PER_PASS}
        self._worker.call(
            "start", **sizes, n_seq_max=len(rows), kv_unified=True, n_threads=threads, n_threads_batch=threads
        )
        for level in levels(rows):
            forks = [(one.parent, one.members[0]) for one in level if one.start and one.parent != one.members[0]]
            self._worker.call("fork", pairs=forks)
            places = [(one.members, at) for one in level for at in range(one.start, one.end)]
            for batch in in_batches(places, min(_TOKENS_PER_PASS, sizes["n_ctx"])):
                readers = [[(row, slots[row][at]) for row in members if at in slots[row]] for members, at in batch]
                entries = [
                    (rows[row][at], at, row, bool(by)) for ([row, *_], at), by in zip(batch, readers, strict=True)
                ]
                logits, states = self._forward(entries, hidden=hidden)
                if uses := [(*use, row) for row, by in enumerate(filter(None, readers)) for use in by]:
                    members, own_slots, logit_rows = zip(*uses, strict=True)
                    yield LogitsPass(logits, logit_rows, members, own_slots, states)

    def _forward(
        self, entries: list[tuple[int, int, int, bool]], *, hidden: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        values = torch.from_numpy(self._worker.call_for_values("decode", entries=entries, hidden=hidden)[1])
        shape = sum(entry[3] for entry in entries), self.vocabulary_size
        states = values[math.prod(shape) :].view(shape[0], -1) if hidden and shape[0] else None
        return values[: math.prod(shape)].view(shape), states


def _placement(device: str, *, has_gpu: bool) -> dict[str, int]:
    """By default llama.cpp spreads the layers over all GPUs. Under a launcher each process takes its own."""
    kind, _, index = device.partition(":")
    if kind not in ("auto", "all", "cpu", "cuda", "mps") or not (index or "0").isdecimal():
        raise InputError(f"--device cannot be {device!r}. Give cpu, cuda, cuda:N, mps or all.")
    if kind in ("cuda", "mps") and not has_gpu:
        raise InputError(f"--device {device}: this build of llama-cpp-python has no GPU. Build it for one, or use cpu.")
    if kind == "cpu" or not has_gpu:
        return {"n_gpu_layers": 0}
    rank = launch.rank_info()
    one_gpu = {"split_mode": 0, "main_gpu": int(index or rank.local_rank)}
    return {"n_gpu_layers": -1} | (one_gpu if index or rank.local_size > 1 else {})
