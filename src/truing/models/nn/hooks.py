"""Forward hooks that read and change activations, and are always removed again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from truing import compat

OnCall = Callable[[tuple[Any, ...], dict[str, Any]], None]
OnOutput = Callable[[torch.Tensor], torch.Tensor | None]


@contextmanager
def hooked(
    *, calls: Mapping[nn.Module, OnCall] | None = None, outputs: Mapping[nn.Module, OnOutput] | None = None
) -> Iterator[None]:
    """`calls` see a module's arguments. `outputs` see its main output, and may return another in its place."""
    with ExitStack() as hooks:
        for module, on_call in (calls or {}).items():
            hooks.enter_context(module.register_forward_pre_hook(_watching(on_call), with_kwargs=True))
        for module, on_output in (outputs or {}).items():
            hooks.enter_context(module.register_forward_hook(_replacing(on_output)))
        yield


def attached(network: nn.Module) -> list[str]:
    """The fingerprints of the artefacts that a user has hooked into a live model. Its weights do not show them."""
    hooks = (hook for module in network.modules() for hook in compat.forward_pre_hooks(module).values())
    return [found for hook in hooks if (found := getattr(hook, "fingerprint", None))]


def main_output(output: Any) -> torch.Tensor:
    """Some blocks return a tensor and others a tuple, so `output[0]` alone may be a batch's first row."""
    return output[0] if isinstance(output, tuple | list) else output


def _watching(on_call: OnCall) -> Callable[..., None]:
    def hook(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        on_call(arguments, keywords)

    return hook


def _replacing(on_output: OnOutput) -> Callable[..., Any]:
    def hook(_: nn.Module, __: Any, output: Any) -> Any:
        replacement = on_output(main_output(output))
        if replacement is None or not isinstance(output, tuple | list):
            return replacement
        return (replacement, *output[1:])

    return hook


@contextmanager
def head_inputs(network: Any) -> Iterator[list[torch.Tensor]]:
    """Gathers the last hidden states of each pass, with a row for each row of its logits."""
    read: list[torch.Tensor] = []
    head = network.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, given: read.append(given[0].flatten(0, -2))):
        yield read
