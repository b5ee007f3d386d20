"""The identities of the method, on random weights."""

import copy
import math
import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from truing.data.facts import read_facts
from truing.models.language.memories import Memory
from truing.models.text.tokenization import Encoder, context_of
from truing.testing import tiny_model
from truing.testing.concepts import rows_about
from truing.training.settings import TrainingConfig
from truing.unlearning.examples import example_of
from truing.unlearning.externalization.settings import Externalize
from truing.unlearning.externalization.soft_prompts import SoftPrompts, safe_for_zeros, word_vectors
from truing.unlearning.externalization.tuning import MemoryTuner, predict
from truing.unlearning.externalization.weighting import code_weights, paper_weight
from truing.unlearning.key_words import KeyWords

GRADIENTS = st.lists(st.integers(-9, 9), min_size=3, max_size=3).filter(any).map(lambda row: gradient(*row))


def gradient(*values):
    return {"first": torch.tensor(values[:2], dtype=torch.float64), "second": torch.tensor(values[2:]).double()}


def scaled(parts, factor):
    return {name: part * factor for name, part in parts.items()}


def prepared(steps, family="llama", shape=(), **options):
    network, tokenizer = tiny_model(family, **dict(shape))
    encoder = Encoder(tokenizer, context_of(network.config), "tiny")
    ada, bram, dov = (
        [example_of(fact, encoder, KeyWords()) for fact in read_facts(rows_about(name))]
        for name in ("Ada", "Bram", "Dov")
    )
    prompts = SoftPrompts(network, [Memory(name, word_vectors(network, 3, seed)) for seed, name in enumerate("ab")])
    settings = Externalize(**(options if "edit" in options else {"forget": [], **options}), retain=[], steps=steps)
    examples = {0: ada} if "edit" in options else {0: ada, 1: bram}
    return (
        network,
        prompts,
        MemoryTuner(settings, TrainingConfig(steps=steps, learning_rate=1e-3, batch_size=2), prompts, examples, dov),
        ada,
    )


def tuned(steps, checkpoint=None, **options):
    network, prompts, tuner, _ = prepared(steps, **options)
    tuner.run(network, 0.01, checkpoint)
    return torch.cat([weight.flatten() for weight in network.parameters()]), [one.vectors for one in prompts.memories()]


def test_the_papers_weight_lies_between_parallel_and_orthogonal():
    own = gradient(1, 0, 0)
    assert paper_weight(own, [gradient(3, 0, 0)], 0.5) == pytest.approx(0.3679, abs=1e-4)
    assert paper_weight(own, [gradient(-3, 0, 0)], 0.5) == pytest.approx(0.3679, abs=1e-4)
    assert paper_weight(own, [gradient(0, 2, 1)], 0.5) == pytest.approx(0.6065, abs=1e-4)
    assert paper_weight(own, [], 0.5) == 1
    # The history is 3/7 of (3, 0, 0) plus 4/7 of (0, 4, 0).
    expected = math.exp(-0.5 * (1 + 9 / math.hypot(9, 16)))
    assert paper_weight(own, [gradient(3, 0, 0), gradient(0, 4, 0)], 0.5) == pytest.approx(expected)


def test_the_codes_weight_is_signed_and_of_one_matrix():
    weights = code_weights(gradient(1, 0, 1), [gradient(-1, 1, 2), gradient(-1, -1, 0)], 0.5)
    assert weights == pytest.approx({"first": 1, "second": math.exp(-1)})


@given(GRADIENTS, st.lists(GRADIENTS, min_size=1, max_size=3), st.sampled_from([0.25, 8.0]))
def test_the_weight_ignores_scale_and_is_one_without_strength(own, others, factor):
    weight = paper_weight(own, others, 0.5)
    assert math.exp(-1) - 1e-9 <= weight <= math.exp(-0.5) + 1e-9
    assert paper_weight(scaled(own, factor), others, 0.5) == pytest.approx(weight)
    assert paper_weight(own, [scaled(other, factor) for other in others], 0.5) == pytest.approx(weight)
    assert paper_weight(own, others, 0) == 1


def test_a_step_changes_its_own_memory_alone():
    start = [memory.vectors for memory in prepared(1)[1].memories()]
    (_, one), (_, two) = tuned(1), tuned(2)
    assert [torch.equal(*pair) for pair in zip(start, one, strict=True)] == [False, True]
    assert [torch.equal(*pair) for pair in zip(one, two, strict=True)] == [True, False]


def test_the_weighting_acts_on_the_model_once_there_is_another_concept():
    assert torch.equal(tuned(1)[0], tuned(1, weighting=0)[0])
    (weights, memories), (plain, same) = tuned(2), tuned(2, weighting=0)
    assert not torch.equal(weights, plain)
    assert all(map(torch.equal, memories, same))


def test_beyond_the_cap_forgetting_has_no_gradient_and_no_memory_has_a_part_in_it():
    network, prompts, tuner, _ = prepared(1)
    with prompts.readable():
        loss = list(tuner.updates(network, 0))[1].loss()  # Random weights have a loss near 7.
    loss.backward()
    assert loss.item() == pytest.approx(-2.5)
    assert not any(weight.grad.any() for weight in network.parameters())
    assert all(block.grad is None for block in prompts.parameters.values())


def test_a_memory_of_zeros_does_not_overflow_the_gradient_of_a_deep_model():
    def gradients(guard):
        network, prompts, _, examples = prepared(1, shape={"num_hidden_layers": 24, "initializer_range": 0.2})
        with prompts.readable(), guard(network):
            zeros = prompts.decoy(0, 3, random.Random(0))  # The fourth decoy is all zeros.
            predict(network, [(zeros, examples[0])]).loss.backward()
        return network.model.layers[0].self_attn.v_proj.weight.grad

    def unguarded(_):
        return torch.enable_grad()

    assert not gradients(unguarded).isfinite().all()
    assert gradients(safe_for_zeros).isfinite().all()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_edit_changes_neither_the_model_nor_another_memory(family):
    network, prompts, tuner, _ = prepared(2, family, edit=[])
    weights, start = copy.deepcopy(network.state_dict()), copy.deepcopy(prompts.memories())
    tuner.run(network, 0.01, None)
    assert all(torch.equal(weight, weights[name]) for name, weight in network.state_dict().items())
    assert [old.id == new.id for old, new in zip(start, prompts.memories(), strict=True)] == [False, True]


def test_a_killed_run_goes_on_to_the_same_weights_and_memories(tmp_path, monkeypatch):
    weights, memories = tuned(4)
    updates = MemoryTuner.updates
    with monkeypatch.context() as patch:
        # On a stopped clock saving takes no time, so every step is saved.
        patch.setattr("truing.training.checkpoints.time", SimpleNamespace(monotonic=lambda: 0.0))
        patch.setattr(
            MemoryTuner, "updates", lambda self, network, step: updates(self, network, step) if step < 3 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            tuned(4, tmp_path / "state")
    resumed, again = tuned(4, tmp_path / "state")
    assert torch.equal(weights, resumed)
    assert all(map(torch.equal, memories, again))
