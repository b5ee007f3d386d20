"""Every use of another library's private names, so that an upgrade can break only this file and its tests.

Importing it imports none of those libraries.
"""

import logging
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

# torch


def onednn_linear() -> Any:
    """oneDNN's linear layer as a function of (inputs, weight, bias), or None in a build that lacks it."""
    import torch

    operator = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    return operator and (lambda inputs, weight, bias: operator(inputs, weight, bias, "none", [], ""))


@contextmanager
def patched_forward(replacements: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Replaces each module's `forward` inside the block. One that accelerate or an outer block has set comes back."""
    before = {module: vars(module).get("forward") for module in replacements}
    try:
        for module, forward in replacements.items():
            vars(module)["forward"] = forward  # `setattr` would register a module as a child.
        yield
    finally:
        for module, own in before.items():
            vars(module).pop("forward", None)
            vars(module).update({} if own is None else {"forward": own})


@contextmanager
def undoing_fsdp(network: Any) -> Iterator[None]:
    """FSDP has no inverse. After the block, each module has its class, its hooks and its parameter objects back."""
    from torch.distributed._composable_state import _module_state_mapping

    def attributes(module: Any) -> dict[str, Any]:
        return {name: one.copy() if isinstance(one, dict) else one for name, one in vars(module).items()}

    before = [(module, type(module), attributes(module)) for module in network.modules()]
    try:
        yield
    finally:
        for module, kind, own in before:
            _module_state_mapping.pop(module, None)
            module.__class__, now = kind, vars(module)
            for name in now.keys() - own.keys():
                del now[name]
            for name, one in own.items():
                if isinstance(one, dict):  # A hook's handle refers to the very dictionary.
                    now[name].clear()
                    now[name].update(one)


def forward_pre_hooks(module: Any) -> dict[int, Any]:
    return dict(module._forward_pre_hooks)


def remove_forward_pre_hook(module: Any, key: int) -> None:
    """Without its handle, which would not reach the hook of a module that has been copied since."""
    del module._forward_pre_hooks[key]
    module._forward_pre_hooks_with_kwargs.pop(key, None)


def coo_parts(tensor: Any) -> tuple[Any, Any]:
    """The indices and values of a sparse tensor. The public methods refuse one that is not coalesced."""
    return tensor._indices(), tensor._values()


def torch_dispatch_mode() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    return TorchDispatchMode


def tree_leaves(values: Any) -> list[Any]:
    from torch.utils._pytree import tree_leaves

    return tree_leaves(values)


# transformers


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    """For this configuration alone. The public setter also changes those below it, which a copy shares."""
    vars(config)["_attn_implementation_internal"] = name


def takes_attention_masks(network: Any) -> bool:
    """Whether its attention goes through transformers' shared interface, which takes any 4D mask."""
    return getattr(network, "_supports_attention_backend", False)


def unsplittable_modules(network: Any) -> list[str]:
    return list(network._no_split_modules or ())


def keys_skipped_on_load(network: Any) -> Sequence[str]:
    """Patterns of the tensors that a checkpoint has and the class does not load."""
    return getattr(network, "_keys_to_ignore_on_load_unexpected", None) or ()


def has_attached_adapter(network: Any) -> bool:
    """Whether transformers itself, and not a `PeftModel`, has put an adapter on it."""
    return getattr(network, "_hf_peft_config_loaded", False)


def read_gguf_header(path: Any, string_arrays: Sequence[str] = ()) -> tuple[dict[str, Any], list[Any], int]:
    """A GGUF file's metadata, its (name, shape, type, offset) of each tensor, and where that table ends.

    The public readers take seconds over the vocabulary, or refuse newer types. The later parts of a split file name no
    architecture, which `_read_metadata` insists on.
    """
    from transformers.integrations.gguf import reader

    content = memoryview(reader._mapped(str(path)))
    magic, version, tensors, keys = struct.unpack_from("<4sIQQ", content)
    if magic != b"GGUF" or version not in reader._GGUF_VERSIONS:
        raise ValueError("it has no header of version 2 or 3")
    metadata, end = {}, 24
    for _ in range(keys):
        key, end = reader._read_string(content, end)
        (kind,) = struct.unpack_from("<I", content, end)
        metadata[key], end = reader._read_value(content, end + 4, kind, key in string_arrays)
    entries, end = reader._read_tensor_table(content, tensors, end)
    return metadata, entries, end


# accelerate, diffusers, bitsandbytes and Inspect


def device_hook(module: Any) -> Any:
    """The hook with which accelerate moves the module's inputs and weights, or None."""
    return getattr(module, "_hf_hook", None)


def execution_device(pipeline: Any) -> Any:
    """Where a pipeline computes. Under CPU offloading its `device` says otherwise."""
    return pipeline._execution_device


def import_bitsandbytes() -> None:
    """Before another library does, if it is installed: on some CPUs its import would fetch a kernel from the hub."""
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    kernels, log = sys.modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"], log.disabled = None, True  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        log.disabled = False
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


def without_inspect_events() -> AbstractContextManager[object]:
    from inspect_ai.log._transcript import suppress_events

    return suppress_events()
