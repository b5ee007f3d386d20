import pytest
import torch
from torch import nn

from truing import compat
from truing.models.nn import cpu_matmul


@pytest.fixture(params=[True, False], ids=["onednn", "blas"])
def layer(request, monkeypatch):
    if request.param and not compat.onednn_linear():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX512" if request.param else "AVX2")
    torch.manual_seed(0)
    return nn.Linear(256, 400)


@pytest.mark.parametrize("shape", [(256,), (0, 256), (1, 1, 256), (7, 1, 256), (2, 3, 5, 256), (200, 256)])
def test_every_way_to_multiply_gives_the_plain_product(layer, shape):
    inputs = torch.randn(*shape[:-1], 512)[..., ::2]
    with torch.inference_mode(), cpu_matmul.fast_matmul(layer):
        assert "forward" in vars(layer)
        found = layer(inputs)
    assert "forward" not in vars(layer)
    torch.testing.assert_close(found, layer(inputs))


@pytest.mark.parametrize("frozen", [False, True])
def test_training_gets_the_plain_derivatives_up_to_the_third(layer, frozen):
    inputs = torch.randn(3, 7, 256, requires_grad=True)
    layer.weight.requires_grad_(not frozen)
    variables = [one for one in (inputs, *layer.parameters()) if one.requires_grad]

    def derivatives():
        value, found = layer(inputs).tanh().sum(), []
        for _ in range(3):
            found += (parts := torch.autograd.grad(value, variables, create_graph=True))
            value = sum(part.square().mean() for part in parts)
        return found

    with cpu_matmul.fast_matmul(layer):
        fast = derivatives()
    for one, plain in zip(fast, derivatives(), strict=True):
        assert (one - plain).norm() < 1e-4 * plain.norm()


def test_gradients_still_flow_and_a_changed_weight_counts(layer):
    inputs = torch.randn(8, 256)
    with cpu_matmul.fast_matmul(layer), cpu_matmul.fast_matmul(layer):
        layer(inputs).sum().backward()
        with torch.no_grad():
            layer.weight.zero_()
            torch.testing.assert_close(layer(inputs), layer.bias.expand(8, -1))
    torch.testing.assert_close(layer.weight.grad, inputs.sum(0).expand(400, -1))


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        (torch.ones(1, 768), "shapes cannot be multiplied"),
        (torch.ones(16, 128), "shapes cannot be multiplied"),
        (torch.ones(8, 256).double(), "must have the same dtype"),
    ],
)
def test_inputs_that_do_not_fit_get_the_usual_error(layer, inputs, complaint):
    with torch.inference_mode(), cpu_matmul.fast_matmul(layer), pytest.raises(RuntimeError, match=complaint):
        layer(inputs)


def test_sparse_inputs_are_still_multiplied(layer):
    inputs = torch.eye(8, 256)
    with torch.inference_mode(), cpu_matmul.fast_matmul(layer):
        found = layer(inputs.to_sparse())
    torch.testing.assert_close(found, layer(inputs))
