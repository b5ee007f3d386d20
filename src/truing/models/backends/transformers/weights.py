"""Loading a network: from files on disk, or from an object that the user holds."""

import copy
import hashlib
import io
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import nullcontext, redirect_stderr, suppress
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM, AutoTokenizer, GgufConfig

from truing import compat
from truing.compat import import_bitsandbytes
from truing.core.errors import InputError
from truing.core.fingerprints import FileWatcher, fingerprint
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.adapters import adapter_state, load_adapter, merge_adapter
from truing.models.backends.transformers.dequantizing import FILE_NAME, GgufReader
from truing.models.backends.transformers.logging import loading, quietly
from truing.models.backends.transformers.multimodal import needs_multimodal_class, processor_template
from truing.models.nn.device_map import DeviceMapper
from truing.models.nn.devices import ALL_GPUS, choose_device, choose_dtype
from truing.models.nn.nf4 import keep_odd_layers_unpacked
from truing.models.packed.files import read_packed
from truing.models.packed.loading import PackedLoader
from truing.models.ref import LiveSource, ModelRef
from truing.models.settings import LanguageModelKind, LocalKind, PackableKind
from truing.models.sources.files import ModelSource


class Weights(ABC):
    """Loads one source as a torch module, each time that it is asked to."""

    name: str
    ref: ModelRef
    config: Any
    tokenizer: Any
    device: torch.device
    dtype: torch.dtype
    processor: Any = None
    source: ModelSource | None = None
    has_packed_layers = False
    is_offloaded = False
    """Whether some weights are offloaded to the CPU or to disk."""

    @abstractmethod
    def load(self, *, private: bool, lossless: bool = False) -> Network:
        """The network. Only a `private` one may be changed. A `lossless` one holds the stored values exactly."""

    @property
    @abstractmethod
    def skeleton(self) -> Network:
        """The network's structure, without loading weights."""

    @abstractmethod
    def describe(self) -> dict[str, Any]: ...

    def fingerprint(self, ref: ModelRef) -> str:
        return ref.fingerprint()


class StoredWeights(Weights):
    """Those of a causal language model. Another kind overrides `_auto_class`, and `_load_tokenizer` if it must."""

    def __init__(self, source: ModelSource, settings: LocalKind) -> None:
        self.name, self.ref = source.name, ModelRef(source)
        self.source = self._source = source
        self._watch = FileWatcher()
        self._full = source.base or source
        self._settings = settings
        self._options: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
        self._gguf = GgufReader(self._full.gguf_file) if self._full.gguf else None
        self._folder, self._fix = (self._gguf.folder, self._gguf.fix) if self._gguf else (self._full.folder, "")
        if self._gguf:
            self._options["gguf_file"] = FILE_NAME
        self.has_packed_layers = isinstance(settings, PackableKind) and settings.packed_layers
        if self.has_packed_layers and source.format != "packed":
            raise InputError(
                f"--packed-layers is for a folder called packed that prune wrote, and {source.name} is none."
            )
        if self._full.format == "packed":
            _ = self._full.weight_files, read_packed(self._full.folder)  # A damaged file is refused before any work.
        self.device = choose_device(settings.device)
        with loading(self._full.name, "configuration", self._fix):
            self.config = AutoConfig.from_pretrained(self._folder, **self._options)
        if self._gguf:
            self._gguf.restore_rope(self.config)
        self._auto = self._auto_class()
        self.dtype = choose_dtype(settings.dtype, self.device, getattr(self.config, "dtype", None))
        self.tokenizer = self._load_tokenizer()
        self._placement: dict[str, Any] = {"device_map": self.device}
        if isinstance(settings, LanguageModelKind) and (settings.device == ALL_GPUS or settings.device_memory):
            self._plan_device_map(settings)

    def load(self, *, private: bool, lossless: bool = False) -> Network:
        options = dict(self._options)
        stored = getattr(self.config, "dtype", None) or self.dtype
        if self._full.gguf:
            options |= {"quantization_config": GgufConfig(dequantize=True), "config": copy.deepcopy(self.config)}
        self._watch.refuse_changes(self._source.files)
        if getattr(self.config, "quantization_config", None) or self._source.base:
            import_bitsandbytes()
        if self.is_offloaded:  # For weights that cannot be read from their own file as they are.
            options["offload_folder"] = tempfile.mkdtemp(prefix="truing-offload-")
            weakref.finalize(self, shutil.rmtree, options["offload_folder"], ignore_errors=True)
        # The readers of GGUF and compressed-tensors draw bars of their own, which no setting turns off.
        is_compressed = self._quantization == "compressed-tensors"
        without_bar = redirect_stderr(io.StringIO()) if self._full.gguf or is_compressed else nullcontext()
        with loading(self._full.name, "weights", self._fix), without_bar:
            network, outcome = self._loader().from_pretrained(
                self._folder,
                dtype=stored if lossless and self.dtype != torch.float32 else self.dtype,
                **copy.deepcopy(self._placement),
                use_safetensors=None if self._full.gguf else True,
                use_kernels=False,  # These would be fetched from the hub, and the user named no such thing.
                output_loading_info=True,
                **options,
            )
        if missing := sorted(outcome["missing_keys"]):
            raise InputError(
                f"{self._full.name} lacks {len(missing)} of its model's tensors, such as {missing[0]}, so they would "
                f"be random. {self._fix or 'Save the whole model again, with its head.'}"
            )
        _refuse_surplus_blocks(network, outcome["unexpected_keys"], self._full.name)
        keep_odd_layers_unpacked(network)
        if is_compressed and network.can_generate():
            with without_bar, torch.no_grad():  # Its first pass unpacks it, which must come before our hooks.
                network(torch.zeros(1, 1, dtype=torch.long, device=network.device))
        if self._source.base:
            with loading(self._source.name, "adapter", f"Check that it was trained on {self._full.name}."):
                network = load_adapter(network, self._source.folder, self._tokens_with_added(), self.device)
        return network.eval().requires_grad_(False)

    @cached_property
    def skeleton(self) -> Network:
        return self._empty_network()

    def _empty_network(self) -> Network:
        with loading(self._full.name, "configuration", self._fix), torch.device("meta"):
            code = self._settings.trust_remote_code
            return self._auto.from_config(copy.deepcopy(self.config), trust_remote_code=code)

    def fingerprint(self, ref: ModelRef) -> str:
        self._watch.refuse_changes(self._source.files)
        precision = self._settings.dtype
        files = fingerprint([ref.fingerprint(), "packed"]) if self.has_packed_layers else ref.fingerprint()
        if self._gguf and isinstance(self._settings, LanguageModelKind) and self._settings.engine == "transformers":
            files = fingerprint([files, "dequantized"])
        return files if precision == "auto" else fingerprint([files, precision])

    def describe(self) -> dict[str, Any]:
        return self._source.describe() | ({"quantization": self._quantization} if self._quantization else {})

    @property
    def _quantization(self) -> str | None:
        return (getattr(self.config, "quantization_config", None) or {}).get("quant_method")

    def _plan_device_map(self, settings: LanguageModelKind) -> None:
        name = self._source.name
        placement = DeviceMapper(
            name, self.device, all_gpus=settings.device == ALL_GPUS, bytes_each=settings.device_memory
        )
        if getattr(self.config, "quantization_config", None):  # Only its quantizer knows what it will take.
            self._placement = {"device_map": "balanced", "max_memory": placement.budgets}
            return
        # A copy that will be saved is loaded in the stored precision, which may be the wider one.
        widest = max(self.dtype, getattr(self.config, "dtype", None) or self.dtype, key=lambda dtype: dtype.itemsize)
        self._placement = {"device_map": placement.device_map(self._empty_network(), widest)}
        self.is_offloaded = placement.offloads(self._placement["device_map"])
        if self.is_offloaded and self._source.format != "safetensors":
            what = {"adapter": "an adapter", "gguf": "a GGUF file", "packed": "packed"}[self._source.format]
            raise InputError(
                f"{name} is {what}, whose weights cannot wait off the device. Give it more room, with --device all "
                "or a higher --device-memory, or save it as a plain folder first."
            )

    def _tokens_with_added(self) -> int:
        """The size of an adapter's tokenizer, if larger than its base's, which may itself exceed the embeddings."""
        if not hasattr(self.tokenizer, "get_vocab") or not (self._source.folder / "tokenizer_config.json").exists():
            return 0
        with suppress(OSError, ValueError):
            if len(self.tokenizer) <= len(AutoTokenizer.from_pretrained(self._folder, **self._options)):
                return 0
        return len(self.tokenizer)

    def _loader(self) -> Any:
        is_packed = self._full.format == "packed"
        return PackedLoader(self._empty_network(), packed_layers=self.has_packed_layers) if is_packed else self._auto

    def _auto_class(self) -> Any:
        """The class of transformers that loads the network. Refuses a model of another kind."""
        return _language_class(self.config, self._full.name)

    def _load_tokenizer(self) -> Any:
        has_own = (self._source.folder / "tokenizer_config.json").exists()
        source = self._source if has_own else self._full
        folder = self._folder if source is self._full else source.folder
        with loading(source.name, "tokenizer", self._fix):
            options = self._options if source is self._full else {"trust_remote_code": self._settings.trust_remote_code}
            # Where mistral-common is installed, transformers would take its tokenizer, which has no template.
            is_mistrals = all((folder / name).exists() for name in ("tekken.json", "tokenizer.json"))
            form = {"mistral_format": False} if is_mistrals else {}
            tokenizer = AutoTokenizer.from_pretrained(folder, **options, **form)
        # Without its files, transformers builds a tokenizer that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise InputError(f"{source.name} has no tokenizer. Save it there too, with tokenizer.save_pretrained.")
        if not (tokenizer.chat_template or source.gguf):
            tokenizer.chat_template = processor_template([source, self._full])
        return tokenizer


class LiveWeights(Weights):
    """A model object that the user holds. It is measured in place, and copied before any change."""

    def __init__(self, network: Network, tokenizer: Any, processor: Any = None) -> None:
        self._given = network
        self._is_adapted = hasattr(network, "get_base_model")
        self._network = network.get_base_model() if self._is_adapted else network
        self.config, self.tokenizer, self.processor = self._network.config, tokenizer, processor
        self.device, self.dtype = self._network.device, self._network.dtype
        self.name = network.config.name_or_path or type(network).__name__
        self.ref = ModelRef(LiveSource(self._hash_content))
        self._require_kind()
        if self._is_adapted and network.active_peft_config.is_prompt_learning:
            raise InputError(
                "This model has a learned prompt, which cannot be merged into weights. Give a LoRA adapter."
            )
        if compat.has_attached_adapter(network):
            raise InputError(
                "transformers has attached an adapter to this model. Give the adapter's folder, or a PeftModel."
            )

    def load(self, *, private: bool, lossless: bool = False) -> Network:
        if not private:
            return self._network
        network = copy.deepcopy(self._given)
        with quietly():
            return (merge_adapter(network) if self._is_adapted else network).eval().requires_grad_(False)

    @property
    def skeleton(self) -> Network:
        return self._network

    def _hash_content(self) -> str:
        config = {key: value for key, value in self.config.to_dict().items() if not key.startswith("_")}
        state = [state_fingerprint(self._network), repr(sorted(config.items())), adapter_state(self._network)]
        return fingerprint([*state, self._preprocessing()])

    def describe(self) -> dict[str, Any]:
        return {"format": "live"}

    def _require_kind(self) -> None:
        if not self._network.can_generate() or self.config.is_encoder_decoder:
            raise InputError(f"A {type(self._network).__name__} is no causal language model. Give one that is.")

    def _preprocessing(self) -> Any:
        """The tokenizer's or processor's state, as JSON, for the fingerprint."""
        return [self.tokenizer.get_vocab(), self.tokenizer.chat_template, self._network.generation_config.eos_token_id]


def state_fingerprint(network: Network) -> str:
    return tensors_fingerprint(network.state_dict())


def tensors_fingerprint(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _refuse_surplus_blocks(network: Network, unused: Iterable[str], name: str) -> None:
    """Other unused tensors are harmless, such as a value head from training."""
    lists = ((path, module) for path, module in network.named_modules() if isinstance(module, torch.nn.ModuleList))
    beyond = tuple(f"{path}.{len(module)}." for path, module in lists)
    if surplus := sorted(key for key in unused if key.startswith(beyond)):
        raise InputError(
            f"{name} holds more blocks than its config.json states, such as {surplus[0]}. Mend the config."
        )


def _language_class(config: Any, name: str) -> Any:
    if "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return AutoModelForCausalLM
    saved_as = (config.architectures or [""])[0]
    has_other_head = saved_as.endswith(("MaskedLM", "Classification", "QuestionAnswering", "PreTraining"))
    if not (has_other_head or config.is_encoder_decoder):
        if needs_multimodal_class(config):
            return AutoModelForMultimodalLM
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
    raise InputError(f"{name} is a {saved_as or config.model_type}. Give a causal language model, such as Llama.")
