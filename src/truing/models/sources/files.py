"""Finding a model's files and checking them, without loading any weights."""

import json
import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils.tqdm import disable_progress_bars
from safetensors import SafetensorError, safe_open

from truing.core import progress
from truing.core.errors import InputError, first_line
from truing.core.files import user_path
from truing.core.fingerprints import file_fingerprint, fingerprint
from truing.core.wording import some
from truing.models.sources.gguf import GgufFile, parts_of
from truing.models.sources.unsupported_formats import refuse_mlx, refuse_ollama_name

PIPELINE_INDEX = "model_index.json"
PACKED_FILE = "packed.safetensors"
REST_FILE = "rest.safetensors"
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>[\w./-]+))?")
_HUB_GGUF = re.compile(
    r"(?:hf\.co/|huggingface\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?"
    r":(?P<type>(?:UD-)?(?:[IT]?Q\d\w*|B?F(?:16|32)|(?:MX|NV)FP4\w*))",
    re.IGNORECASE,
)
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
# Only files that decide what the model does: a log or a report saved beside them changes no fingerprint.
_DECIDING_FILE = re.compile(r"config|token|vocab|merges|chat_template|\.(safetensors|model|py)$")
_UNWANTED = ["*/*", "consolidated*"]  # Subfolders, and Mistral's second copy of its weights.
_MODEL_FORMS = "Give a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct, a model's folder, or a GGUF file."


@dataclass(frozen=True)
class ModelSource:
    name: str
    folder: Path
    gguf: str | None = None
    repo: str | None = None
    base: "ModelSource | None" = None
    """For an adapter, the model that it adapts."""

    @property
    def format(self) -> Literal["gguf", "adapter", "packed", "safetensors"]:
        is_packed = any((self.folder / name).exists() for name in (PACKED_FILE, REST_FILE))
        return "gguf" if self.gguf else "adapter" if self.base else "packed" if is_packed else "safetensors"

    @property
    def location(self) -> str:
        """A name that finds these very files again, from any folder and whatever the hub's branch becomes."""
        if self.repo and not self.gguf:
            return f"{self.repo}@{self.folder.name}"
        return str(self.folder.resolve() / (self.gguf or ""))

    @cached_property
    def weight_files(self) -> list[Path]:
        """Downloads them first, for a model on the hub."""
        if self.gguf:
            return self.gguf_file.parts
        if self.repo and not self._is_whole():
            progress.say(f"Downloading {self.name}")
            _download(self.name, self.repo, self.folder.name, ["*.safetensors"])
        if not self._is_whole():
            raise InputError(self._why_not_whole())
        files = sorted(self.folder.glob("*.safetensors"))
        for file in files:
            try:
                with safe_open(file, "np"):
                    pass
            except (SafetensorError, OSError) as error:
                raise InputError(f"{file} is damaged ({first_line(error)}). Copy or download it again.") from None
        return files

    @property
    def files(self) -> list[Path]:
        """Those that decide what the model does, with its base's."""
        beside = [] if self.gguf else [file for file in self.folder.iterdir() if _DECIDING_FILE.search(file.name)]
        return [*filter(Path.is_file, {*self.weight_files, *beside}), *(self.base.files if self.base else ())]

    @cached_property
    def fingerprint(self) -> str:
        if self.gguf:
            first, *later = self._weight_hashes.values()
            return fingerprint([first, *later]) if later else first
        return fingerprint([self.hashes, self.base.fingerprint if self.base else None])

    @property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each file that decides what the model does, without its base's."""
        weights = self._weight_hashes
        others = () if self.gguf else (file for file in self.folder.iterdir() if _DECIDING_FILE.search(file.name))
        return weights | {
            file.name: content_hash(file) for file in others if file.is_file() and file.name not in weights
        }

    @property
    def weights_fingerprint(self) -> str:
        """Of the weights alone, whatever becomes of the configuration and the tokenizer."""
        return fingerprint([self._weight_hashes, self.base.weights_fingerprint if self.base else None])

    @property
    def model_type(self) -> str | None:
        """None where there is no sound config.json to tell it. Loading then says what is wrong."""
        full = self.base or self
        with suppress(InputError):
            return None if full.gguf else read_json(full.folder / "config.json").get("model_type")
        return None

    @cached_property
    def gguf_file(self) -> GgufFile:
        return GgufFile(self.folder / (self.gguf or ""))

    def describe(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"format": self.format, "bytes": sum(file.stat().st_size for file in self.files)}
        if self.repo:
            facts["revision"] = self.folder.name
        if self.base:
            facts["base"] = self.base.name
        if self.gguf:
            facts["tensor_types"] = self.gguf_file.tensor_types
        return facts

    @cached_property
    def _weight_hashes(self) -> dict[str, str]:
        return {file.name: content_hash(file) for file in self.weight_files}

    def _missing_shards(self) -> list[str]:
        index = self.folder / "model.safetensors.index.json"
        shards = set(read_json(index).get("weight_map", {}).values()) if index.exists() else set()
        return sorted(shard for shard in shards if not (self.folder / shard).exists())

    def _is_whole(self) -> bool:
        return any(self.folder.glob("*.safetensors")) and not self._missing_shards()

    def _why_not_whole(self) -> str:
        if missing := self._missing_shards():
            return f"{self.name} lacks {missing[0]}, a part of its weights. Copy or download it again."
        if fix := _gguf_advice(self.folder, self.repo):
            return f"{self.name} has no safetensors weights. {fix}"
        return (
            f"{self.name} has no safetensors weights. Files such as pytorch_model.bin are pickles, which can run code "
            "and are never loaded. Convert the model to safetensors."
        )


def find_model(name: str, *, with_code: bool = False, adapters_above: int = 0) -> ModelSource:
    """A path wins over a hub id of the same name. Of a hub model, only the small files are fetched yet."""
    path = _expanded(name)
    if name and path.is_file():
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError(f"{name} is a file, and no GGUF file. {_MODEL_FORMS}")
        return ModelSource(name, path.parent, gguf=path.name)
    repo = None
    if not (name and path.is_dir()):
        if tagged := _HUB_GGUF.fullmatch(name):
            return _download_gguf(name, tagged["repo"], tagged["revision"], tagged["type"])
        refuse_ollama_name(name)
        match = _HUB_NAME.fullmatch(name)
        if not match or path.suffix.lower() in (".gguf", ".safetensors"):
            raise InputError(f"There is no model at {name!r}. {_MODEL_FORMS}")
        repo = match["repo"]
        path = _download(name, repo, match["revision"], _SMALL_FILES + ["*.py"] * with_code)
    if (path / "adapter_config.json").exists():
        refuse_mlx(name, read_json(path / "adapter_config.json"))
        return ModelSource(name, path, repo=repo, base=_base_of(path, with_code, adapters_above))
    if not (path / "config.json").exists():
        fix = _gguf_advice(path, repo) or _MODEL_FORMS
        if (path / "params.json").exists():
            fix = "It is in Mistral's or Meta's own format. Give its version for transformers, or a server's address."
        if (path / PACKED_FILE).exists():
            fix = "A packed model is its whole folder, so copy all of that."
        raise InputError(f"{name} holds no model: it has no config.json. {fix}")
    source = ModelSource(name, path, repo=repo)
    if source.model_type:
        refuse_mlx(name, read_json(path / "config.json"))
    return source


def saved_class(name: str) -> str:
    """The class that a folder or a hub model was saved from, which tells its kind. Empty if that is not known."""
    for file in ("config.json", "adapter_config.json"):
        with suppress(OSError, ValueError, HfHubHTTPError):
            settings = read_json(_one_file(name, file))
            if "pretrained_cfg" in settings:  # timm's own format, which transformers wraps.
                return "TimmWrapperForImageClassification"
            if file == "config.json":
                return str((settings.get("architectures") or [""])[0])
            base = (settings.get("auto_mapping") or {}).get("base_model_class", "")
            return "ForSequenceClassification" if settings.get("task_type") == "SEQ_CLS" else str(base)
    return ""


def holds_pipeline(name: str) -> bool:
    """Whether diffusers saved this folder or hub model. The hub is asked only about a name that is no other model."""
    with suppress(OSError, ValueError, HfHubHTTPError):
        return not saved_class(name) and _one_file(name, PIPELINE_INDEX).is_file()
    return False


def with_subfolders(name: str, patterns: list[str], unwanted: Sequence[str] = ()) -> tuple[Path, str | None]:
    """A model's folder, and its repository if it has one. Of a hub model, the files that fit are fetched."""
    path, match = user_path(name), _HUB_NAME.fullmatch(name)
    if path.is_dir():
        return path, None
    if not match:
        raise InputError(f"There is no model at {name!r}. Give a hub id or a folder.")
    return _download(name, match["repo"], match["revision"], patterns, unwanted), match["repo"]


def _gguf_advice(folder: Path, repo: str | None) -> str | None:
    if files := sorted(folder.glob("*.gguf")):
        return f"Name the GGUF file itself, such as {files[0]}."
    return f"Name one of its GGUF files by its type, as in {repo}:Q4_K_M." if "gguf" in (repo or "").lower() else None


def _download_gguf(name: str, repo: str, revision: str | None, quantization: str) -> ModelSource:
    """The file holds the tokenizer, so it is fetched whole at once."""
    any_case = "".join(f"[{letter.upper()}{letter.lower()}]" if letter.isalpha() else letter for letter in quantization)
    patterns = [f"*[-._/]{any_case}{ending}.gguf" for ending in ("", "-?????-of-?????")]
    folder = _download(name, repo, revision, patterns, ["*mmproj*"])
    fitting = (file for file in folder.rglob("*.gguf") if any(fnmatchcase(file.as_posix(), one) for one in patterns))
    found = sorted({str(parts_of(file)[0].relative_to(folder)) for file in fitting if "mmproj" not in file.name})
    if not found:
        raise InputError(f"{repo} has no GGUF file of the type {quantization}. Check the name against its files.")
    if len(found) > 1:
        raise InputError(f"{name} fits {some(found)}. Give the path of one of them, in {folder}.")
    return ModelSource(name, folder, gguf=found[0], repo=repo)


def _expanded(name: str) -> Path:
    """A packed file stands for its folder."""
    path = user_path(name)
    return path.parent if path.name == PACKED_FILE and path.is_file() else path


def _one_file(name: str, file: str) -> Path:
    path, match = _expanded(name), _HUB_NAME.fullmatch(name)
    if path.exists() or not match or path.suffix.lower() in (".gguf", ".safetensors"):
        return path / file
    repo, revision = match["repo"], match["revision"]
    cached = try_to_load_from_cache(repo, file, revision=revision)
    with disable_progress_bars():
        return Path(cached if isinstance(cached, str) else hf_hub_download(repo, file, revision=revision))


def _base_of(adapter: Path, with_code: bool, adapters_above: int) -> ModelSource:
    file = adapter / "adapter_config.json"
    settings = read_json(file)
    base = settings.get("base_model_name_or_path")
    if settings.get("num_virtual_tokens"):
        raise InputError(f"{adapter} is a learned prompt, which cannot be merged into weights. Give a LoRA adapter.")
    if not isinstance(base, str) or not base or adapters_above:
        raise InputError(f"{file}: base_model_name_or_path must name the full model that the adapter was trained on.")
    if (adapter / base).is_dir() and not Path(base).is_dir():
        base = str(adapter / base)
    elif settings.get("revision") and not Path(base).is_dir():
        base += f"@{settings['revision']}"
    try:
        return find_model(base, with_code=with_code, adapters_above=adapters_above + 1)
    except InputError as error:
        raise InputError(f"{file}, base_model_name_or_path: {error}") from None


def _download(
    name: str, repo: str, revision: str | None, patterns: list[str], unwanted: Sequence[str] = _UNWANTED
) -> Path:
    try:
        with disable_progress_bars() if "*.json" in patterns else nullcontext():
            folder = snapshot_download(repo, revision=revision, allow_patterns=patterns, ignore_patterns=[*unwanted])
    except (OSError, ValueError, HfHubHTTPError) as error:
        raise InputError(
            f"There is no folder {name!r}, and the Hugging Face hub gave no such model ({first_line(error)}). "
            "Check the name and the connection, and set HF_TOKEN for a private or gated model."
        ) from None
    return Path(str(folder))


def content_hash(file: Path) -> str:
    # The hub's cache names a large file by its SHA-256, which saves reading gigabytes.
    stored = file.resolve()
    is_named_by_hash = stored.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", stored.name)
    return stored.name if is_named_by_hash else file_fingerprint(file)


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is damaged ({first_line(error)}). Copy or download it again.") from None
