import copy

import pytest
import torch
from torch.nn import functional

from truing import InputError
from truing.models.text.tokenization import Tokens
from truing.testing import tiny_model
from truing.training import checkpoints
from truing.training.loop import Diverged, Procedure, Update, train, train_steps
from truing.training.objectives import next_token_loss
from truing.training.settings import TrainingConfig

ROWS = [Tokens.joined([5 + row] * (1 + row % 3), [20 + row, 0, 40 + row]) for row in range(10)]


def trained(network, **options):
    settings = {name: options.pop(name) for name in list(options) if name in TrainingConfig.model_fields}
    objective = options.pop("objective", next_token_loss)
    before = copy.deepcopy(network.state_dict())
    losses = train(
        network,
        ROWS,
        objective,
        TrainingConfig(**{"steps": 12, "learning_rate": 3e-3, "batch_size": 4} | settings),
        **options,
    )
    assert network.state_dict().keys() == before.keys()
    return losses, {name for name, weight in network.state_dict().items() if not torch.equal(weight, before[name])}


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_loss_covers_the_scored_tokens_and_no_padding(family):
    network, _ = tiny_model(family)
    each = [
        functional.cross_entropy(network(torch.tensor([row.ids])).logits[0, -4:-1], torch.tensor(row.ids[-3:]))
        for row in ROWS
    ]
    assert next_token_loss(network, ROWS).item() == pytest.approx(torch.stack(each).mean().item(), abs=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("weights", ["all", "lora", "last-1"])
def test_each_choice_of_weights_learns_and_moves_nothing_else(family, weights):
    network, _ = tiny_model(family)
    start = next_token_loss(network, ROWS).item()
    _, moved = trained(network, weights=weights)
    assert next_token_loss(network, ROWS).item() < start - 0.1
    expected = {
        "all": set(network.state_dict()),
        "lora": {
            name
            for name, weight in network.state_dict().items()
            if weight.ndim == 2 and (".0." in name or ".1." in name)
        },
        "last-1": {name for name in network.state_dict() if ".1." in name},
    }
    assert moved == expected[weights]
    assert not network.training


def test_weights_outside_a_mask_stay_bit_identical():
    network, _ = tiny_model()
    name = "model.layers.0.mlp.up_proj.weight"
    before = network.get_parameter(name).detach().clone()
    mask = torch.rand(before.shape, generator=torch.Generator().manual_seed(0)) < 0.3
    assert trained(network, masks={name: mask})[1] == {name}
    assert torch.equal(network.get_parameter(name) != before, mask)


@pytest.mark.parametrize("weights", ["all", "lora"])
def test_a_killed_run_repeats_no_step_and_ends_on_the_same_weights(tmp_path, monkeypatch, weights):
    monkeypatch.setattr(checkpoints, "TRAINING_PER_SAVING", 0)
    calls = []

    def dying_once(network, batch):
        calls.append(batch)
        if len(calls) == 8:
            raise KeyboardInterrupt
        return next_token_loss(network, batch)

    unbroken, killed, resumed = (tiny_model("gpt2")[0] for _ in range(3))  # GPT-2 has dropout, so seeds matter.
    expected, _ = trained(unbroken, weights=weights)
    options = {"weights": weights, "objective": dying_once, "checkpoint": tmp_path / "state.safetensors"}
    with pytest.raises(KeyboardInterrupt):
        trained(killed, **options)
    assert trained(resumed, **options)[0] == expected
    assert len(calls) == 13
    assert all(torch.equal(a, b) for a, b in zip(unbroken.parameters(), resumed.parameters(), strict=True))


def test_small_gradients_survive_float16():
    def faint(model, batch):
        return next_token_loss(model, batch) * 1e-7

    assert trained(tiny_model()[0].half(), weights="last-1", objective=faint, steps=1, learning_rate=0.1)[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_trained_in_float32_and_handed_back_as_it_came(dtype):
    network, seen = tiny_model()[0].to(dtype), set()

    def watching(model, batch):
        seen.update(parameter.dtype for parameter in model.parameters() if parameter.requires_grad)
        return next_token_loss(model, batch)

    assert trained(network, weights="last-1", objective=watching, steps=2)[1]
    assert seen == {torch.float32}
    assert {parameter.dtype for parameter in network.parameters()} == {dtype}


def test_any_module_can_be_trained_and_the_callers_random_state_is_left_alone():
    torch.manual_seed(0)
    line, state = torch.nn.Linear(1, 1, bias=False), torch.get_rng_state()
    train(
        line,
        [1.0, 2.0],
        lambda f, xs: (f(torch.tensor(xs)[:, None])[:, 0] - 3 * torch.tensor(xs)).square().mean(),
        TrainingConfig(steps=150, learning_rate=0.1),
    )
    assert line.weight.item() == pytest.approx(3, abs=0.05)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_diverging_run_stops_with_a_clear_message():
    with pytest.raises(InputError, match="diverged at step 1"):
        trained(tiny_model()[0], objective=lambda network, batch: next_token_loss(network, batch) * torch.inf)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "mlp.down_proj.weight"),
        ("gpt2", "mlp.c_proj.weight"),
        ("mixtral", "experts.down_proj"),
        ("bloom", "dense_4h_to_h.weight"),
    ],
)
def test_down_trains_the_output_of_each_mlp_alone(family, name):
    _, moved = trained(tiny_model(family)[0], weights="down", steps=1)
    assert [found.endswith(name) for found in moved] == [True, True]


def test_a_wide_model_shares_prefixes_in_training_and_gets_the_same_gradients():
    network, _ = tiny_model(hidden_size=256)
    rows = [Tokens.joined([7, 8, 9, *row.ids[:-3]], row.ids[-3:]) for row in ROWS]
    read = []
    network.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    shared = torch.autograd.grad(next_token_loss(network, rows), network.parameters())
    assert read[-1] < 0.7 * sum(len(row.ids) - 1 for row in rows)
    alone = sum(
        network(torch.tensor([row.ids])).logits[0, -4:-1].log_softmax(-1)[range(3), row.ids[-3:]] for row in rows
    )
    for found, expected in zip(shared, torch.autograd.grad(-alone.mean() / 10, network.parameters()), strict=True):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def test_a_procedure_paces_its_updates_ends_when_it_has_none_and_spares_unused_extras():
    network = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(network.weight)
    used, unused = (torch.nn.Parameter(torch.zeros(1)) for _ in range(2))

    def updates(model, step):
        if step < 3:
            yield Update(lambda: model.weight.sum() + used.sum())
            yield Update(lambda: -model.weight.sum(), optimizer=1, lr_scale=0.25)

    procedure = Procedure(updates, optimizers=2, extra={"used": used, "unused": unused}, extra_learning_rate=0.5)
    settings = TrainingConfig(steps=9, learning_rate=0.1, optimizer="sgd", momentum=0, max_grad_norm=9)
    assert len(train_steps(network, procedure, settings)) == 3
    assert [network.weight.item(), used.item(), unused.item()] == pytest.approx([3 * (-0.1 + 0.025), -1.5, 0])
    with pytest.raises(Diverged, match="step 1"):
        train_steps(network, Procedure(lambda model, _: [Update(lambda: model.weight.sum() / 0)]), settings)
