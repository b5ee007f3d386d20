"""Each private name that compat.py uses must still mean what it did. Several would fail in silence otherwise."""

import ast
import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from families import family_model
from torch import nn

import truing
from truing import compat
from truing.testing import tiny_model, tiny_pipeline


def test_no_other_file_uses_a_private_name_that_the_package_does_not_define():
    files = [file for file in Path(truing.__file__).parent.rglob("*.py") if file.name != "compat.py"]
    trees = {file: list(ast.walk(ast.parse(file.read_text()))) for file in files}
    ours, used = {"_asdict", "_replace"}, set()  # Those of a named tuple are public.
    for file, nodes in trees.items():
        for node in nodes:
            match node:
                case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                    ours.add(name)
                case ast.Attribute(attr=name, ctx=ast.Store()):
                    ours.add(name)
                case ast.Attribute(attr=name):
                    used.add((name, file.name))
                case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(str(name)), *_]):
                    used.add((name, file.name))
                case ast.ImportFrom(module, names):
                    used |= {(part, file.name) for part in (*module.split("."), *(one.name for one in names))}
    assert {(name, file) for name, file in used if re.fullmatch(r"_[a-z]\w*", name) and name not in ours} == set()


def test_onednn_multiplies_as_torch_does():
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    torch.manual_seed(0)
    layer, inputs = nn.Linear(8, 4).requires_grad_(False), torch.randn(5, 8)
    assert torch.allclose(compat.onednn_linear()(inputs, layer.weight, layer.bias), layer(inputs), atol=1e-5)


def test_a_patched_forward_nests_and_is_undone_after_an_error():
    layer = nn.Identity()
    with compat.patched_forward({layer: lambda value: value + 1}):
        with pytest.raises(ZeroDivisionError), compat.patched_forward({layer: lambda value: 1 / value}):
            layer(0)
        assert layer(0) == 1
    with compat.patched_forward({layer: nn.ReLU()}):
        assert (layer(-torch.ones(())), list(layer.children())) == (0, [])
    assert "forward" not in vars(layer)


def test_a_hook_is_found_and_removed_on_a_copy():
    layer = nn.Identity()
    layer.register_forward_pre_hook(lambda _, given, more: ((given[0] + 1,), more), with_kwargs=True)
    twin = copy.deepcopy(layer)
    (key,) = compat.forward_pre_hooks(twin)
    compat.remove_forward_pre_hook(twin, key)
    assert (layer(0), twin(0)) == (1, 0)


def test_operators_and_the_tensors_in_their_results_can_be_watched():
    seen = []

    class Watching(compat.torch_dispatch_mode()):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.extend(compat.tree_leaves(result := func(*args, **kwargs or {})))
            return result

    values = torch.ones(3)
    with Watching():
        values.sort()
    assert [one.dtype for one in seen] == [torch.float32, torch.long]
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], check_invariants=True)
    assert [part.tolist() for part in compat.coo_parts(sparse)] == [[[0, 0]], [1.0, 2.0]]


def test_what_transformers_tells_of_a_network():
    from peft import LoraConfig

    network = tiny_model()[0]
    assert (compat.takes_attention_masks(network), compat.takes_attention_masks(tiny_model("bloom")[0])) == (
        True,
        False,
    )
    assert compat.unsplittable_modules(network) == ["LlamaDecoderLayer"]
    config = copy.copy(network.config)
    compat.set_attention_implementation(config, "eager")
    assert [*map(compat.attention_implementation, (network.config, config))] == ["sdpa", "eager"]
    assert any(re.search(one, "mtp.fc.weight") for one in compat.keys_skipped_on_load(family_model("qwen3.5")[0]))
    assert not compat.has_attached_adapter(network)
    network.add_adapter(LoraConfig(target_modules=["q_proj"]))
    assert compat.has_attached_adapter(network)


def test_where_accelerate_and_diffusers_compute():
    from accelerate import cpu_offload

    layer = nn.Linear(2, 2)
    weight = layer.weight.detach().clone()
    assert compat.device_hook(layer) is None
    cpu_offload(nn.Sequential(layer), torch.device("cpu"))
    assert torch.equal(compat.device_hook(layer).weights_map["weight"], weight)
    assert compat.execution_device(tiny_pipeline("sd1")) == torch.device("cpu")


def test_importing_it_imports_no_library_and_bitsandbytes_brings_no_hub_kernels():
    script = (
        "import sys; from truing import compat; assert 'torch' not in sys.modules; compat.import_bitsandbytes();"
        "assert 'bitsandbytes' in sys.modules and 'kernels' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_inspect_records_no_event_inside_the_block():
    from inspect_ai.log import transcript

    before = len(transcript().events)
    with compat.without_inspect_events():
        transcript().info("hidden")
    transcript().info("shown")
    assert [event.data for event in transcript().events[before:]] == ["shown"]
