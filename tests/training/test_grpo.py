import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from truing import InputError
from truing.models.backends.transformers.inference.scoring import scored_logits
from truing.models.text.tokenization import Tokens
from truing.testing import tiny_model
from truing.training import grpo
from truing.training.advantages import outcome_advantages, token_advantages
from truing.training.grpo import FlatReward, Rollout, kl_estimates, train_grpo
from truing.training.reference import Reference
from truing.training.settings import GrpoConfig
from truing.training.trainable import trainable

PROMPT = [5, 6, 7]
OPTIONS = [20, 21]
REWARDS = st.lists(st.lists(st.floats(-1, 1), max_size=6), min_size=2, max_size=8)


def lists(rows):
    return [pytest.approx(row.tolist(), abs=1e-4) for row in rows]


def log_probs(network, samples):
    """Of a policy that chooses among `OPTIONS`."""
    chosen = torch.tensor([OPTIONS.index(one.ids[at]) for one in samples for at in one.scored])
    return scored_logits(network, samples)[:, OPTIONS].float().log_softmax(-1).gather(1, chosen[:, None])[:, 0]


def rolling(reward, groups=2, size=6):
    def roll_out(network, _step):
        ids = torch.tensor([PROMPT] * groups * size)
        for _ in range(2):
            picks = network(ids).logits[:, -1, OPTIONS].float().softmax(-1).multinomial(1)
            ids = torch.cat([ids, torch.tensor(OPTIONS)[picks]], 1)
        rollouts = [Rollout(Tokens.joined(PROMPT, row[-2:]), 2, reward(row[-2:])) for row in ids.tolist()]
        return [rollouts[start : start + size] for start in range(0, len(rollouts), size)]

    return roll_out


def firsts(reply):
    return reply.count(OPTIONS[0]) / 2


def settings(**options):
    return GrpoConfig(**{"steps": 4, "learning_rate": 3e-3} | options)


@given(REWARDS)
def test_advantages_sum_to_zero_at_each_position_and_are_bounded(rewards):
    rows = token_advantages(rewards)
    assert [len(row) for row in rows] == [len(row) for row in rewards]
    for position in range(max(map(len, rewards))):
        column = [float(row[position]) for row in rows if len(row) > position]
        assert sum(column) == pytest.approx(0, abs=1e-5)
        assert max(map(abs, column)) <= (len(column) - 1) / math.sqrt(len(column)) + 1e-6


def test_known_advantages():
    assert torch.cat(outcome_advantages([1, 0, -1], [1, 1, 1])).tolist() == pytest.approx([1, 0, -1], abs=1e-6)
    assert lists(outcome_advantages([1 + 0, 0 + 1], [2, 2])) == [[0, 0], [0, 0]]
    assert lists(token_advantages([[1, 0], [0, 1]])) == [[0.7071, -0.7071], [-0.7071, 0.7071]]


@given(st.lists(st.floats(-1, 1), min_size=2, max_size=8))
def test_one_step_of_equal_length_is_plain_grpo(rewards):
    stepwise = token_advantages([[reward] * 3 for reward in rewards])
    assert lists(outcome_advantages(rewards, [3] * len(rewards))) == [row.tolist() for row in stepwise]


@pytest.mark.parametrize("rewards", [[0.92] * 5, [0.1 + 0.2, 0.3], [1e9 + 1e-6, 1e9], [1.0]])
def test_ties_have_no_advantage(rewards):
    assert not torch.cat(outcome_advantages(rewards, [2] * len(rewards))).any()
    assert not torch.cat(token_advantages([[reward] for reward in rewards])).any()


def test_length_earns_nothing_unless_padding_is_asked_to_count():
    rewards = [[0.5], [0.5, 0.5]]
    assert lists(token_advantages(rewards)) == [[0], [0, 0]]
    assert lists(token_advantages(rewards, count_padding=True)) == [[0], [0, 0.7071]]


def test_the_divergence_is_zero_at_the_start():
    first = torch.tensor([-1.0, -2.0, -3.0])
    assert not kl_estimates(first, first).any()
    assert kl_estimates(first, first + 1).tolist() == pytest.approx([math.e - 2] * 3)


@pytest.mark.parametrize(
    ("weights", "dtype"), [("all", torch.float32), ("lora", torch.float32), ("last-1", torch.bfloat16)]
)
def test_the_reward_rises(weights, dtype):
    network = tiny_model()[0].to(dtype)
    curves = train_grpo(network, rolling(firsts), log_probs, settings(steps=12, weights=weights, learning_rate=1e-2))
    assert sum(curves.reward[-3:]) / 3 > sum(curves.reward[:2]) / 2 + 0.15
    assert curves.divergence[0] == pytest.approx(0, abs=1e-4)
    assert curves.divergence[-1] > 0.01
    assert [picture.series[0].y for picture in curves.pictures()] == [curves.reward, curves.varied, curves.divergence]


@pytest.mark.parametrize("weights", ["all", "lora", "last-1"])
def test_the_reference_is_the_first_model_and_lora_keeps_no_copy(weights):
    network, ids = tiny_model()[0], torch.tensor([PROMPT])
    at_first, reference = network(ids).logits, Reference(network, weights)
    held = len(pickle.dumps(reference)) - len(pickle.dumps(network))
    with trainable(network, settings(weights=weights), None) as parameters:
        for parameter in parameters.values():
            parameter.data.add_(0.1)
        trained = network(ids).logits
        with reference.in_place():
            assert torch.equal(network(ids).logits, at_first)
        assert torch.equal(network(ids).logits, trained)
    assert not torch.allclose(trained, at_first)
    trained_bytes = sum(parameter.nbytes for parameter in parameters.values())
    assert held == pytest.approx(0 if weights == "lora" else trained_bytes, rel=0.2, abs=1000)


def test_dropout_is_off_and_passes_add_up_to_one_batch(monkeypatch):
    found = []
    for tokens in (1024, 1):
        monkeypatch.setattr(grpo, "TOKENS_PER_PASS", tokens)
        network = tiny_model("gpt2")[0]
        curves = train_grpo(network, rolling(firsts), log_probs, settings(optimizer="sgd"))
        found.append(torch.cat([weight.flatten() for weight in network.parameters()]))
        assert curves.divergence[-1] > 0
    assert torch.allclose(*found, atol=1e-6)


@pytest.mark.parametrize(("patience", "steps"), [(None, "4 steps"), (2, "2 steps")])
def test_a_reward_that_never_varies_is_named_and_moves_nothing(patience, steps):
    network = tiny_model()[0]
    before = copy.deepcopy(network.state_dict())
    with pytest.raises(FlatReward, match=rf"never varied within a group in {steps} \(its mean was 0.92\).* Try this"):
        train_grpo(network, rolling(lambda _: 0.92), log_probs, settings(patience=patience), advice="Try this.")
    assert all(torch.equal(weight, before[name]) for name, weight in network.state_dict().items())


def test_a_reward_that_is_no_number_is_refused():
    with pytest.raises(InputError, match="not a finite number"):
        train_grpo(tiny_model()[0], rolling(lambda _: math.nan), log_probs, settings())


@pytest.mark.parametrize("weights", ["all", "lora"])
def test_a_killed_run_goes_on_to_the_same_weights_and_curves(tmp_path, weights):
    def killed(network, step):
        if step == 2:
            raise KeyboardInterrupt
        return rolling(firsts)(network, step)

    whole, resumed, path = tiny_model()[0], tiny_model()[0], tmp_path / "state.safetensors"
    expected = train_grpo(whole, rolling(firsts), log_probs, settings(weights=weights))
    with pytest.raises(KeyboardInterrupt):
        train_grpo(tiny_model()[0], killed, log_probs, settings(weights=weights), checkpoint=path)
    assert train_grpo(resumed, rolling(firsts), log_probs, settings(weights=weights), checkpoint=path) == expected
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))
