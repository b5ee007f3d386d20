"""Folding a PEFT adapter into the weights that it adapts."""

from typing import Any

from torch import nn


def merged(adapted: Any) -> Any:
    """The plain network that computes what this `PeftModel` does. It takes the `PeftModel` apart."""
    if any(layer.disable_adapters for layer in _adapter_layers(adapted)):
        return adapted.unload()
    network = adapted.get_base_model()
    ends = (network.get_input_embeddings(), network.get_output_embeddings())
    embeddings, head = (getattr(end, "base_layer", getattr(end, "original_module", end)) for end in ends)
    # With tied weights, an update that is merged into one end would change the other too.
    if head is not None and (embeddings, head) != ends and embeddings.weight is head.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        network.config.tie_word_embeddings = False
    return adapted.merge_and_unload()


def adapter_state(network: nn.Module) -> list[str]:
    """What decides a live adapter's effect, besides its weights."""
    switches = ("active_adapters", "disable_adapters", "scaling")
    return [repr([getattr(layer, name, None) for name in switches]) for layer in _adapter_layers(network)]


def _adapter_layers(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if hasattr(module, "base_layer")]
