"""Writing a language model in a format that ships. A file appears whole or not at all."""

import copy
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from truing.core import progress
from truing.core.errors import InputError, Problems
from truing.core.escaping import on_one_line
from truing.core.extras import require
from truing.core.files import PARTIAL, sync, writing_in
from truing.core.permissions import equalize
from truing.core.runs import MANIFEST
from truing.core.scope import Scope
from truing.core.subjects import Capability, base_model
from truing.core.wording import size
from truing.data.sensitive import Matcher
from truing.models.backends.llama_cpp.process import Worker
from truing.models.backends.transformers.engine import TransformersEngine
from truing.models.backends.transformers.logging import quietly
from truing.models.backends.transformers.multimodal import needs_multimodal_class
from truing.models.backends.transformers.saving import copy_sentencepiece
from truing.models.export.settings import GGUF, ExportTarget
from truing.models.language.model import LanguageModel
from truing.models.nn.layers import find_blocks, matrices

_GROUP_SIZES = (128, 64, 32)  # Those that vLLM's kernels take.
_MOST_BYTES_PER_WEIGHT = 1.1  # Of a quantized file.


class Exporter:
    """For `original` and the models that are made from it. Building one loads no weights."""

    def __init__(self, format: str, original: Any, user: str, scope: Scope) -> None:
        """`user` is the option or the repair that asks for it."""
        original = base_model(original)
        is_text_only = isinstance(original, LanguageModel) and Capability.IMAGES not in original.capabilities
        if not (is_text_only and isinstance(original.engine, TransformersEngine)):
            raise InputError(f"{user} is for causal language models of text, and {original.name} is none. Drop it.")
        if original.source and original.source.gguf:
            raise InputError(f"{user} needs the model that {original.name} was made from, and no GGUF file.")
        with Problems() as problems:
            for module in ("auto_round", "llama_cpp" if format == GGUF else "compressed_tensors"):
                problems.attempt(require, module, user)
        self._format, self._original, self._weights = format, original, original.engine.weights
        self._trust_remote_code, self._secrets = scope.trust_remote_code, scope.secrets
        self._group_size = None if format == GGUF else self._fitting_group_size()
        self.parameters = sum(weight.numel() for weight in original.skeleton.parameters())

    def preflight(self, out: Path, *, models: int, files: int) -> None:
        """Refuses what would fail only after the training. The run holds so many saved models and quantized files."""
        self._require_space(out, models, files)
        if self._format != GGUF or (out / MANIFEST).exists():
            return
        config = copy.deepcopy(self._weights.config)
        config.architectures = config.architectures or [type(self._original.skeleton).__name__]
        with tempfile.TemporaryDirectory() as name, writing_in(Path(name)), quietly():
            work = Path(name)
            for part in (config, self._weights.tokenizer):
                part.save_pretrained(work / "saved")
            copy_sentencepiece(self._weights, work / "saved")
            self._to_gguf(work / "saved", work, vocabulary_only=True)
            with self._in_llama_cpp(work / "out") as worker:
                worker.call("has_gpu")  # Any call opens the file.

    def export(self, model: LanguageModel, target: ExportTarget, path: Path, scratch: Path) -> None:
        """As `llama-quantize` writes the type, or by round-to-nearest."""
        if target.format != GGUF:
            with _writing(path, scratch) as work:
                options = {"scheme": target.type, "group_size": self._group_size}
                folder = self._staged(_as_folder(model, work), work)
                self._run(work, folder, **options, trust_remote_code=self._trust_remote_code)
        elif target.is_quantized:
            self.convert(model, base := scratch / "unquantized.gguf", scratch)
            self.quantize(base, target.type, path, scratch)
            base.unlink()
        else:
            self.convert(model, path, scratch, target.type)

    def convert(self, model: LanguageModel, path: Path, scratch: Path, type: str | None = None) -> None:
        with _writing(path, scratch) as work:
            self._to_gguf(_as_folder(model, work), work, type=type)
            with self._in_llama_cpp(work / "out") as worker:
                worker.call("load", n_gpu_layers=0)

    def quantize(
        self,
        base: Path,
        type: str,
        path: Path,
        scratch: Path,
        tensor_types: Mapping[str, int] | None = None,
        importance: Path | None = None,
    ) -> None:
        """`importance` is an .npz file with each tensor's importance matrix."""
        options = {"tensor_types": dict(tensor_types or {}), "importance": importance and str(importance)}
        bar = progress.task("quantizing", 1, logged=False)
        with _writing(path, scratch) as work, self._in_llama_cpp(base) as worker, bar:
            worker.call("quantize", out=str(work / "out"), type=type, threads=torch.get_num_threads(), **options)

    @contextmanager
    def _in_llama_cpp(self, file: Path) -> Iterator[Worker]:
        worker = Worker(file, f"the converted {self._original.name}")
        try:
            yield worker
        finally:
            worker.stop()

    def _to_gguf(self, folder: Path, work: Path, **options: Any) -> None:
        name = Path(self._original.name).resolve().name  # It ships in the file, and may be that of a removed person.
        name = "model" if Matcher(self._secrets, personal=True).is_in(name) else name
        self._run(work, self._staged(folder, work), name=name, **options)

    def _staged(self, folder: Path, work: Path) -> Path:
        """Without pickles. Without code too, unless it is trusted: some converters would run it unasked."""
        (staged := work / "model").mkdir()
        wanted = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".safetensors", *[".py"] * self._trust_remote_code)
        for name, file in ((file.name, file) for file in folder.iterdir()):
            if name.endswith("config.json") and not self._trust_remote_code:
                settings = json.loads(file.read_bytes())
                (staged / name).write_text(json.dumps({key: settings[key] for key in settings if key != "auto_map"}))
            elif file.suffix in wanted:
                (staged / name).symlink_to(file.resolve())
        return staged

    def _run(self, work: Path, folder: Path, **options: Any) -> None:
        request = json.dumps({"folder": str(folder), "out": str(work / "out"), **options})
        command = [sys.executable, "-P", str(Path(__file__).with_name("converter.py")), self._format, request]
        with progress.task("converting", 1, logged=False):
            done = subprocess.run(
                command, cwd=work, env=os.environ | {"HF_HUB_OFFLINE": "1"}, input=b"", capture_output=True
            )
        if done.returncode:
            last = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
            said = on_one_line(last if done.returncode > 0 else "the converter was killed, as when memory runs out")
            raise InputError(f"{self._original.name} cannot be exported as {self._format}: {said[:300].rstrip('.')}.")

    def _fitting_group_size(self) -> int:
        name, blocks = self._original.name, find_blocks(self._original.skeleton)
        layers = [one for block in blocks for one in matrices(block)]
        widths = {one.weight.shape[1] for one in layers}
        fitting = [group for group in _GROUP_SIZES if not any(width % group for width in widths)]
        if needs_multimodal_class(self._weights.config):
            fault = "it is multimodal"
        elif not all(isinstance(one.module, torch.nn.Linear) for one in layers):
            fault = "some of its matrices are no linear layers"
        elif not fitting:
            fault = f"the width of a layer is no multiple of {_GROUP_SIZES[-1]}"
        else:
            return fitting[0]
        raise InputError(f"{name} cannot be exported as {self._format}: {fault}. Try --export gguf:Q4_K_M.")

    def _require_space(self, out: Path, models: int, files: int) -> None:
        stored = (getattr(self._weights.config, "dtype", None) or self._weights.dtype).itemsize
        each = models * stored + 2 * (self._format == GGUF) + files * _MOST_BYTES_PER_WEIGHT
        present = sum(file.lstat().st_size for file in out.rglob("*"))  # From the run that this one continues.
        free = shutil.disk_usage(next(filter(Path.exists, (out, *out.absolute().parents)))).free
        if free < (needed := round(each * self.parameters) - present):
            raise InputError(
                f"The model and its exported files need about {size(needed)} in {out}, which has {size(free)} free. "
                "Make room, or choose another --out."
            )


def _as_folder(model: LanguageModel, work: Path) -> Path:
    """An adapter is merged, and a live or changed model is saved."""
    if model.source and model.source.format == "safetensors" and not model.is_transformed:
        return model.source.weight_files[0].parent
    model.release()
    with model.editing("export") as copied:
        copied.save(work / "saved")
    return work / "saved"


@contextmanager
def _writing(path: Path, scratch: Path) -> Iterator[Path]:
    """Yields a folder to work in, whose `out` then moves to `path`. A killed run's converter may still be writing."""
    scratch.mkdir(parents=True, exist_ok=True)
    for stale in scratch.glob(f"*{PARTIAL}"):
        shutil.rmtree(stale, ignore_errors=True)
    with tempfile.TemporaryDirectory(PARTIAL, dir=scratch) as name:
        work = Path(name).absolute()
        try:
            yield work
        except InputError:
            (work / "probe").write_bytes(bytes(1 << 20))  # A full disk has the clearer error, which llama.cpp hides.
            raise
        if (out := work / "out").is_dir():
            equalize(out)
        for file in filter(Path.is_file, (out, *out.rglob("*"))):
            sync(file)
        out.replace(path)
