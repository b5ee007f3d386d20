"""Loading a PEFT adapter onto its base model, and merging it where that keeps its effect."""

import copy
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import AutoModelForCausalLM

Shapes = Mapping[str, list[int]]
"""Of an adapter's tensors, by their paths in the network that it was trained on."""


def load_adapter(network: Any, folder: Path, tokens: int, device: torch.device) -> Any:
    """The network with the adapter that is saved in `folder`, with room for this many `tokens`, if it added any."""
    from peft import PeftModel

    with safe_open(folder / "adapter_model.safetensors", "pt") as file:
        keys = file.keys()
        shapes = {key.removeprefix("base_model.model."): file.get_slice(key).get_shape() for key in keys}
    _resize(network, shapes, tokens)
    side = _adapted_submodel(network, shapes)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        adapted = merge_adapter(PeftModel.from_pretrained(side, folder, torch_device=str(device)))
    if side is network:
        return adapted
    network.set_output_embeddings(adapted.get_output_embeddings())
    if not adapted.config.tie_word_embeddings:
        _untie(network.config)
    return network


def merge_adapter(adapted: Any) -> Any:
    """The network that computes what this `PeftModel` does. It takes the `PeftModel` apart.

    On a quantized base the adapter's layers stay, since requantizing the sum would erase most of the update.
    """
    if any(layer.disable_adapters for layer in _adapter_layers(adapted)):
        return adapted.unload()
    network = adapted.get_base_model()
    if getattr(network.config, "quantization_config", None) and not _is_dequantized(network):
        return network
    ends = (network.get_input_embeddings(), network.get_output_embeddings())
    embeddings, head = (getattr(end, "base_layer", getattr(end, "original_module", end)) for end in ends)
    # With tied weights, an update that is merged into one end would change the other too.
    if head is not None and (embeddings, head) != ends and embeddings.weight is head.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        _untie(network.config)
    return adapted.merge_and_unload()


def adapter_state(network: nn.Module) -> list[str]:
    """What decides a live adapter's effect, besides its weights."""
    switches = ("active_adapters", "disable_adapters", "scaling")
    return [repr([getattr(layer, name, None) for name in switches]) for layer in _adapter_layers(network)]


def _is_dequantized(network: Any) -> bool:
    """As a GGUF file's weights are."""
    return bool(getattr(network.config.quantization_config, "dequantize", False))


def _untie(config: Any) -> None:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False


def _resize(network: Any, shapes: Shapes, tokens: int) -> None:
    """To the table that the adapter was trained with. That may be padded, or cut down to the tokenizer."""
    table = network.get_input_embeddings() if "text" in network.input_modalities else None
    if not isinstance(table, nn.Embedding):
        return
    ends = (table, network.get_output_embeddings())
    names = "|".join(path.rpartition(".")[2] for path, module in network.named_modules() if module in ends)
    by_rows = re.compile(rf"(^|\.)({names})\.(((token_adapter\.)?base_layer|modules_to_save|lora_B)\.)?weight$")
    by_columns = re.compile(rf"(^|\.)({names})\.lora_embedding_A$")
    stored = [shape[0] for key, shape in shapes.items() if by_rows.search(key)]
    stored += [shape[1] for key, shape in shapes.items() if by_columns.search(key)]
    before = table.num_embeddings
    if (rows := max(stored, default=max(tokens, before))) != before:
        network.resize_token_embeddings(rows, mean_resizing=False)
        for end in filter(None, (network.get_input_embeddings(), network.get_output_embeddings())):
            end.weight.data[before:] = end.weight.data[:before].mean(0)  # Rows that it lacks must not be random.


def _adapted_submodel(network: Any, shapes: Shapes) -> Any:
    """For an adapter of a multimodal model's text-only class: that class, around the language side's own modules."""
    config = network.config.get_text_config()
    if config is network.config or not network.can_generate():
        return network
    decoder = network.get_decoder().base_model
    paths = {path for path, _ in network.named_modules()}
    starts = tuple(f"model.{name}." for name, _ in decoder.named_children() if f"model.{name}" not in paths)
    if not any(key.startswith(starts) for key in shapes):
        return network
    with torch.device("meta"):
        side = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    side.model, side.lm_head = decoder, network.get_output_embeddings()
    side.config.quantization_config = getattr(network.config, "quantization_config", None)
    for mark in ("is_loaded_in_4bit", "is_loaded_in_8bit", "hf_quantizer"):  # PEFT chooses its layers by these.
        setattr(side, mark, getattr(network, mark, None))
    return side


def _adapter_layers(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if hasattr(module, "base_layer")]
