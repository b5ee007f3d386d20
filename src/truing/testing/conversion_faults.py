"""Faults that real conversions have had, planted in a file of any Llama model with a byte-level tokenizer."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from truing.models.backends.transformers.logging import quietly
from truing.models.sources.gguf import interleaved_rows
from truing.testing.gguf_files import tokenizer_metadata, write_gguf
from truing.testing.tiny import seeded

Tensors = dict[str, np.ndarray]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
OTHER_TEMPLATE = "{% for message in messages %}[INST] {{ message.content }} [/INST]{% endfor %}"
_TEMPLATE, _TOKENIZER = "tokenizer.chat_template", "tokenizer.ggml."


@dataclass
class Export:
    """A model on its way into a file. A fault changes the model, or what is written of it."""

    folder: Path
    original: Path | str
    network: Any
    tokenizer: Any
    metadata: dict[str, Any] = field(default_factory=dict)
    edit: Callable[[Tensors], object] = lambda _: None

    def save(self, name: str) -> Path:
        for part in (self.network, self.tokenizer):
            part.save_pretrained(self.folder / name)
        return self.folder / name

    def take_as_original(self) -> None:
        """For a fault that only a model with some feature can have."""
        self.original = self.save("original")

    def token(self, text: str) -> int:
        return self.tokenizer.encode(text, add_special_tokens=False)[-1]

    def stated(self, key: str) -> Any:
        """The tokenizer's value, to be changed in place."""
        return self.metadata.setdefault(_TOKENIZER + key, tokenizer_metadata(self.tokenizer)[_TOKENIZER + key])


@dataclass(frozen=True)
class Fault:
    plant: Callable[[Export], object]
    cause: str
    """A pattern for the words that name it."""
    is_folder: bool = False

    def write(self, original: Path | str, folder: Path, matrix_type: str = "Q8_0") -> tuple[Path, Path | str]:
        """The faulty file, and the original to audit it against."""
        folder.mkdir(parents=True, exist_ok=True)
        with quietly(), torch.no_grad():
            network = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
            self.plant(export := Export(folder, original, network, AutoTokenizer.from_pretrained(original)))
            if self.is_folder:
                return export.save("shipped"), export.original
        file = folder / "shipped.gguf"
        with np.errstate(all="ignore"):
            write_gguf(export.network, export.tokenizer, file, matrix_type, export.metadata, export.edit)
        return file, export.original


def _set(key: str, value: Callable[[Export], Any]) -> Callable[[Export], None]:
    return lambda export: export.metadata.update({key: value(export)})


def _template(change: Callable[[str], str | None]) -> Callable[[Export], None]:
    return lambda export: setattr(export.tokenizer, "chat_template", change(export.tokenizer.chat_template))


def _tensors(edit: Callable[[Tensors], object]) -> Callable[[Export], None]:
    return lambda export: setattr(export, "edit", edit)


def _swap(items: Any, first: Any, second: Any) -> None:
    items[first], items[second] = copy.copy(items[second]), copy.copy(items[first])


def _other_end_token(export: Export) -> None:
    export.network.config.eos_token_id = export.network.generation_config.eos_token_id = 0


def _end_token_of_base(export: Export) -> None:
    export.tokenizer.eos_token = export.tokenizer.convert_ids_to_tokens(0)


def _two_start_tokens(export: Export) -> None:
    export.metadata[_TOKENIZER + "add_bos_token"] = True
    export.tokenizer.chat_template = "{{ bos_token }}" + export.tokenizer.chat_template


def _typed(token: Callable[[Export], int], kind: str) -> Callable[[Export], None]:
    return lambda export: export.stated("token_type").__setitem__(token(export), int(gguf.TokenType[kind]))


def _all_tokens_normal(export: Export) -> None:
    export.metadata[_TOKENIZER + "token_type"] = [int(gguf.TokenType.NORMAL)] * len(export.tokenizer)


def _added_token_as_control(export: Export) -> None:
    export.tokenizer.add_tokens(["?"])
    export.take_as_original()
    _typed(lambda export: export.token("?"), "CONTROL")(export)


def _scaling_dropped(export: Export) -> None:
    export.network.config.rope_parameters |= LLAMA3_ROPE
    export.network.config.max_position_embeddings = 131_072
    export.take_as_original()
    export.edit = lambda tensors: tensors.pop("rope_freqs.weight")


def _not_interleaved(export: Export) -> None:
    config = export.network.config
    for block in export.network.model.layers:
        for layer, heads in (("q_proj", config.num_attention_heads), ("k_proj", config.num_key_value_heads)):
            weight = getattr(block.self_attn, layer).weight
            weight.copy_(weight[np.argsort(interleaved_rows(len(weight), heads))])


def _rows_swapped(export: Export) -> None:
    export.edit = lambda tensors: _swap(tensors["token_embd.weight"], export.token("3"), export.token("9"))


def _head_lost(export: Export) -> None:
    head = export.network.lm_head
    with seeded(0):
        head.weight = torch.nn.Parameter(head.weight + 0.3 * head.weight.std() * torch.randn_like(head.weight))
    export.network.config.tie_word_embeddings = False
    export.take_as_original()
    export.edit = lambda tensors: tensors.pop("output.weight")


def _last_block_lost(export: Export) -> None:
    del export.network.model.layers[-1]
    export.network.config.num_hidden_layers -= 1


def _adapter_merged(times: int) -> Callable[[Export], None]:
    def plant(export: Export) -> None:
        with seeded(0):
            adapted = get_peft_model(export.network, LoraConfig(target_modules="all-linear", init_lora_weights=False))
        layers = [layer for layer in adapted.modules() if hasattr(layer, "lora_B")]
        for layer in layers:  # As after light fine-tuning: a hundredth of each matrix.
            size = layer.get_delta_weight("default").norm() / layer.base_layer.weight.norm()
            layer.lora_B["default"].weight.mul_(0.01 / size)
        export.network = adapted
        export.take_as_original()
        for layer in layers:
            layer.scaling["default"] *= times
        export.network = adapted.merge_and_unload()

    return plant


def _zero_tail(tensors: Tensors) -> None:
    for name in [*tensors][-6:-3]:
        tensors[name][:] = 0


def _swap_roles(tensors: Tensors) -> None:
    for name in [name for name in tensors if "ffn_gate" in name]:
        _swap(tensors, name, name.replace("gate", "up"))


def _swap_blocks(tensors: Tensors) -> None:
    for name in [name for name in tensors if name.startswith("blk.0.")]:
        _swap(tensors, name, name.replace("0", "1"))


def _shift_norms(tensors: Tensors) -> None:
    tensors |= {name: weight + 1 for name, weight in tensors.items() if "norm" in name}


def _quantize_twice(tensors: Tensors) -> None:
    kind = gguf.GGMLQuantizationType.Q4_0
    matrices = {name: one for name, one in tensors.items() if name.startswith("blk.") and one.ndim == 2}
    tensors |= {name: gguf.dequantize(gguf.quantize(one, kind), kind) for name, one in matrices.items()}


SOUND = Fault(lambda _: None, "")
FAULTS = {
    "wrong end token": Fault(_set(_TOKENIZER + "eos_token_id", lambda _: 0), r"(stops|ends a reply) at <\|"),
    "wrong end token, in a folder": Fault(_other_end_token, r"generation config stops at <\|", is_folder=True),
    "end token reset by a merge, in a folder": Fault(_end_token_of_base, r"tokenizer stops at <\|", is_folder=True),
    "a full stop as the end token": Fault(
        _set(_TOKENIZER + "eot_token_id", lambda one: one.token(".")), r"reply at \."
    ),
    "no chat template": Fault(_template(lambda _: None), "no chat template"),
    "no chat template, in a folder": Fault(_template(lambda _: None), "no chat template", is_folder=True),
    "another model's template": Fault(_template(lambda _: OTHER_TEMPLATE), r"template renders .*\[INST\]"),
    "template cut short": Fault(_template(lambda text: text[:-12]), "template fails"),
    "template ends with a line break": Fault(
        _template(lambda text: text + "{{ '\\n' }}"), r"template renders .*\\n\\n"
    ),
    "template opens no reply": Fault(
        _template(lambda text: text.replace("add_generation_prompt", "false")), "template renders"
    ),
    "template drops system messages": Fault(
        _template(lambda text: "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}" + text),
        "template renders a system message",
    ),
    "two start tokens": Fault(_two_start_tokens, r"prompts begin with (<\|\w+\|>){2}"),
    "wrong pre-tokenizer": Fault(_set(_TOKENIZER + "pre", lambda _: "llama-bpe"), "tokenizer splits"),
    "half of the merges lost": Fault(
        _set(_TOKENIZER + "merges", lambda one: (merges := one.stated("merges"))[: len(merges) // 2]),
        "tokenizer splits",
    ),
    "two tokens swapped": Fault(lambda one: _swap(one.stated("tokens"), 700, 800), "vocabulary differs in 2 tokens"),
    "chat tokens marked as normal": Fault(_all_tokens_normal, r"\|> is no added token"),
    "added token marked as control": Fault(_added_token_as_control, r"\? has become a control token"),
    "word marked as control": Fault(_typed(lambda one: one.token(" the"), "CONTROL"), 'the" has become a control'),
    "rotary base lost": Fault(_set("llama.rope.freq_base", lambda _: None), r"rope\.freq_base is 10000,"),
    "rotary base lost, in a folder": Fault(
        lambda one: one.network.config.rope_parameters.update(rope_theta=1e4), "rope_theta is 10000,", is_folder=True
    ),
    "Llama 3's rotary scaling dropped": Fault(_scaling_dropped, "rotary scaling is missing"),
    "linear rotary scaling added": Fault(_set("llama.rope.scaling.factor", lambda _: 4.0), "rotary scaling is linear"),
    "wrong epsilon": Fault(_set("llama.attention.layer_norm_rms_epsilon", lambda _: 0.01), "epsilon is 0.01"),
    "short context": Fault(_set("llama.context_length", lambda _: 256), "context_length is 256"),
    "last block lost": Fault(_last_block_lost, "block_count"),
    "query and key rows not interleaved": Fault(_not_interleaved, r"\(attn_[qk] and attn_[qk]\)"),
    "embedding rows swapped": Fault(_rows_swapped, '"3" has that of "9"'),
    "output head lost": Fault(_head_lost, "lacks the original's output head"),
    "overflow in one weight": Fault(
        _tensors(lambda tensors: tensors["blk.1.ffn_down.weight"].put(5, np.inf)), r"not finite, in blk\.1\.ffn_down"
    ),
    "zeros from a broken download": Fault(_tensors(_zero_tail), "only zeros in blk"),
    "gate and up projections swapped": Fault(_tensors(_swap_roles), r"\(ffn_(gate|up) and ffn_(gate|up)\)"),
    "two blocks swapped": Fault(_tensors(_swap_blocks), r"blk\.[01]\.\w+\.weight is off"),
    "one added to the norms": Fault(_tensors(_shift_norms), r"norm\.weight is off"),
    "requantized from 4 bits": Fault(_tensors(_quantize_twice), "where Q8_0 explains"),
    "adapter lost in the merge": Fault(_adapter_merged(0), "lost in the merge"),
    "adapter merged twice": Fault(_adapter_merged(2), "merged twice"),
}
