"""Gradient checkpointing: where a batch is long, its activations and logits are computed again, and not kept."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from truing.compat import patched_forward
from truing.models.nn.data_parallel import is_sharded
from truing.models.nn.layers import find_blocks, without_dropout

MAX_TOKENS_KEPT = 1024
LOGITS_PER_CHUNK = 2**26  # With their float32 copies and gradients, about 1 GB.
_ATTENTION_KERNELS = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
}

Summary = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From some rows of logits and their targets to a number for each row."""


def checkpointed_blocks(network: nn.Module, tokens: int) -> AbstractContextManager[None]:
    """For passes over this many `tokens` in all. Blocks then keep only their inputs for the backward pass."""
    is_large = tokens > MAX_TOKENS_KEPT or is_sharded(network)  # Whoever shards is short of memory.
    # An adapter on fused experts makes a copy of their weights for each pass, which a block would keep.
    is_costly = torch.is_grad_enabled() and (is_large or _has_adapted_experts(network))
    blocks = find_blocks(network) if is_costly else ()
    return patched_forward({block: partial(_checkpointed_forward, block, block.forward) for block in blocks})


def summarised(logits: torch.Tensor, targets: torch.Tensor, summary: Summary) -> torch.Tensor:
    """A part at a time, so that whatever `summary` makes of the logits is never held for all of them."""
    return _in_chunks(summary, logits, targets, logits.shape[-1])


def summarised_logits(
    network: Any, logits: Callable[[], torch.Tensor], targets: torch.Tensor, summary: Summary
) -> torch.Tensor:
    """What `summary(logits(), targets)` gives. If there are many, they are made from the hidden states in parts."""
    head = network.get_output_embeddings() if type(network).__module__.startswith("transformers.") else None
    vocabulary = network.config.get_text_config().vocab_size if head is not None else 0
    if head is None or len(targets) * vocabulary <= LOGITS_PER_CHUNK:
        found = logits()
        return summary(found, targets.to(found.device))
    decoded: list[Any] = []
    with _without_head(network, head), network.get_decoder().register_forward_hook(lambda *one: decoded.append(one[2])):
        hidden = logits()
    through_head = partial(_through_head, network, head, decoded)
    return _in_chunks(lambda part, own: summary(through_head(part), own), hidden, targets, vocabulary)


def _in_chunks(summary: Summary, rows: torch.Tensor, targets: torch.Tensor, vocabulary: int) -> torch.Tensor:
    size, targets = max(1, LOGITS_PER_CHUNK // vocabulary), targets.to(rows.device)
    if len(rows) <= size:
        return summary(rows, targets)
    parts = zip(rows.split(size), targets.split(size), strict=True)
    return torch.cat([checkpoint(summary, *part, use_reentrant=False) for part in parts])


@contextmanager
def _without_head(network: Any, head: nn.Module) -> Iterator[None]:
    """Inside, a pass gives what the head would read in place of its logits."""
    read: list[torch.Tensor] = []

    def withhold(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        read.append(arguments[0])
        return (arguments[0][..., :1, :],)

    def substitute(_: nn.Module, __: Any, output: Any) -> None:
        output.logits = read.pop().to(output.logits.device)

    with head.register_forward_pre_hook(withhold), network.register_forward_hook(substitute, prepend=True):
        yield


def _through_head(network: Any, head: nn.Module, decoded: list[Any], hidden: torch.Tensor) -> torch.Tensor:
    """Models cap or scale what their head gives, each in its own way. A pass without the blocks has them do it."""
    token = torch.zeros(1, 1, dtype=torch.long, device=hidden.device)
    with (
        patched_forward({network.get_decoder(): lambda *_, **__: decoded[-1]}),
        head.register_forward_pre_hook(lambda _, given: (hidden[None].to(given[0].device),)),
        without_dropout(network),
    ):
        return network.forward(input_ids=token, use_cache=False).logits[0]


def _checkpointed_forward(block: nn.Module, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    # By the time of the backward pass, dropout and other attention kernels may be on again.
    is_training, kernels = block.training, [kernel for kernel, is_on in _ATTENTION_KERNELS.items() if is_on()]

    def run(*given: Any) -> Any:
        with nullcontext() if is_training else without_dropout(block), sdpa_kernel(kernels):
            return forward(*given, **named)

    return checkpoint(run, *arguments, use_reentrant=False)


def _has_adapted_experts(network: nn.Module) -> bool:
    return any(hasattr(module, "base_layer") and hasattr(module, "parameter_name") for module in network.modules())
