"""A pipeline on disk, or one that the user holds. Both describe their parts without loading weights."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoTokenizer

from truing import compat
from truing.core.errors import InputError
from truing.core.fingerprints import FileWatcher, fingerprint
from truing.models.backends.transformers.adapters import adapter_state
from truing.models.backends.transformers.logging import loading
from truing.models.backends.transformers.weights import state_fingerprint
from truing.models.nn.devices import choose_device, choose_dtype
from truing.models.pipelines.diffusers_utils import Part, diffusers_quietly, part_of, public_config
from truing.models.settings import LocalKind
from truing.models.sources.files import PIPELINE_INDEX, ModelSource, content_hash, read_json, with_subfolders

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_HALF = "fp16"
_OTHER_COPIES = [f"*.{variant}[.-]*" for variant in (_HALF, "bf16", "non_ema", "ema")]
DENOISERS = ("unet", "transformer")


class StoredPipeline:
    def __init__(self, name: str, settings: LocalKind) -> None:
        self._settings, self._watch = settings, FileWatcher()
        self._folder, self._repo = with_subfolders(name, _SMALL_FILES + ["*.py"] * settings.trust_remote_code)
        index = read_json(self._folder / PIPELINE_INDEX)
        kinds = {
            part: kind[1] for part, kind in public_config(index).items() if isinstance(kind, list) and len(kind) == 2
        }
        self._parts = {part: kind for part, kind in kinds.items() if kind}
        self._left_out = dict.fromkeys(kinds.keys() - self._parts.keys())  # Such as SD3's third encoder.
        self.name = name
        self.location: str | None = f"{self._repo}@{self._folder.name}" if self._repo else str(self._folder.resolve())
        self.kind = _class_of(index.get("_class_name"), name)
        if missing := [part for part in self._parts if not (self._folder / part).is_dir()]:
            raise InputError(f"{name} lacks the folder {missing[0]}, a part of it. Copy or download it again.")
        self.device = choose_device(settings.device)
        # Stable Diffusion is run in float16, and the coarser bfloat16 shows in its images. Transformers overflow in it.
        self.dtype = choose_dtype(settings.dtype, self.device, torch.float16 if "unet" in self._parts else None)

    def part(self, name: str) -> Part | None:
        if name not in self._parts:
            return None
        file = self._folder / name / ("scheduler_config.json" if name == "scheduler" else "config.json")
        if not file.is_file():
            raise InputError(f"{file} is missing. Copy or download the pipeline again.")
        return Part(self._parts[name], read_json(file))

    @cached_property
    def tokenizer(self) -> Any:
        with loading(self.name, "tokenizer"):
            return AutoTokenizer.from_pretrained(self._folder / "tokenizer", trust_remote_code=False)

    @cached_property
    def parameters(self) -> int:
        """Of the denoiser, which does nearly all of the work."""
        files = [file for part in DENOISERS for file in self._files.get(part, [])]
        return sum(map(_size, files))

    def load(self) -> Any:
        self._refuse_changes()
        options = {"variant": self._variant, "dtype": self.dtype, "use_safetensors": True, "local_files_only": True}
        code = self._settings.trust_remote_code
        with diffusers_quietly(), loading(self.name, "weights"):
            pipeline = self.kind.from_pretrained(str(self._folder), trust_remote_code=code, **self._left_out, **options)
            empty = [
                f"{part}.{name}"
                for part, module in _modules(pipeline).items()
                for name, weight in module.named_parameters()
                if weight.is_meta
            ]
            if not empty:
                return pipeline.to(self.device)
        raise InputError(f"{self.name} lacks {len(empty)} of its tensors, such as {empty[0]}. Save it again.")

    @property
    def fingerprint(self) -> str:
        self._refuse_changes()
        return self._fingerprint

    def _refuse_changes(self) -> None:
        self._watch.refuse_changes(file for part in self._files for file in (self._folder / part).iterdir())

    @cached_property
    def _fingerprint(self) -> str:
        hashes = {part: _folder_hashes(self._folder / part, self._files.get(part, [])) for part in self._parts}
        index = read_json(self._folder / PIPELINE_INDEX)
        return fingerprint([hashes, public_config(index)])

    def describe(self) -> dict[str, Any]:
        return {"format": "safetensors"} | ({"revision": self._folder.name} if self._repo else {})

    @cached_property
    def _variant(self) -> str | None:
        """Many repositories hold their weights twice. The half-precision copy is used only where it is the only one."""
        self._fetch(self._weighted, "*", _OTHER_COPIES)
        lacking = [part for part in self._weighted if not _weights(self._folder / part, None)]
        self._fetch(lacking, f"*.{_HALF}*", [])
        return _HALF if lacking else None

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        """Each part's weights, downloaded and found whole."""
        variant, files = self._variant, {}
        for part in self._weighted:
            folder = self._folder / part
            whole = ModelSource(f"{self.name}/{part}", folder).weight_files
            files[part] = _weights(folder, variant) or _weights(folder, None) or whole
        return files

    @property
    def _weighted(self) -> list[str]:
        return [part for part in self._parts if (self._folder / part / "config.json").exists()]

    def _fetch(self, parts: list[str], stem: str, unwanted: list[str]) -> None:
        if parts and self._repo and self.location:
            with_subfolders(self.location, [f"{part}/{stem}.safetensors" for part in parts], unwanted)


class LivePipeline:
    """A pipeline object that the user holds. It runs on its own device, in its own precision."""

    location: str | None = None

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self.kind = type(pipeline)
        self.name: str = pipeline.name_or_path or self.kind.__name__
        self.device, self.dtype = compat.execution_device(pipeline), pipeline.dtype

    def part(self, name: str) -> Part | None:
        return part_of(self._pipeline, name)

    @property
    def tokenizer(self) -> Any:
        return self._pipeline.tokenizer

    @property
    def parameters(self) -> int:
        modules = _modules(self._pipeline)
        return sum(weight.numel() for part in DENOISERS if part in modules for weight in modules[part].parameters())

    def load(self) -> Any:
        return self._pipeline

    @property
    def fingerprint(self) -> str:
        pipeline = self._pipeline
        try:
            states = {part: [state_fingerprint(one), adapter_state(one)] for part, one in _modules(pipeline).items()}
        except NotImplementedError:  # Sequential offloading leaves no data in the tensors.
            raise InputError(f"{self.name} has weights that cannot be read. Use enable_model_cpu_offload.") from None
        parts = (self.part(name) for name in (*DENOISERS, "vae", "scheduler"))
        configs = [repr(part and (part.kind, part.config)) for part in parts]
        words = [one.get_vocab() for one in pipeline.components.values() if hasattr(one, "get_vocab")]
        return fingerprint([states, configs, words])

    def describe(self) -> dict[str, Any]:
        return {"format": "live"}


def _class_of(name: Any, pipeline: str) -> Any:
    with diffusers_quietly() as diffusers:
        found = getattr(diffusers, name, None) if isinstance(name, str) else None
        if not (isinstance(found, type) and issubclass(found, diffusers.DiffusionPipeline)):
            raise InputError(
                f"{pipeline} is a {name}, which diffusers does not have. Load it, and pass it from Python."
            )
    return found


def _modules(pipeline: Any) -> dict[str, torch.nn.Module]:
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def _weights(folder: Path, variant: str | None) -> list[Path]:
    """A variant's name stands before the suffix, and before a shard's number."""
    files = sorted(folder.glob("*.safetensors"))
    return [file for file in files if (file.stem.partition(".")[2].partition("-")[0] or None) == variant]


def _folder_hashes(folder: Path, weights: list[Path]) -> dict[str, str]:
    small = [file for pattern in [*_SMALL_FILES, "*.py"] for file in folder.glob(pattern)]
    return {file.name: content_hash(file) for file in [*small, *weights]}


def _size(file: Path) -> int:
    with safe_open(file, "np") as tensors:
        return sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118
