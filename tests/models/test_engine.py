import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import truing
from truing.data import samples
from truing.data.prompts import Prompt, read_prompts
from truing.models.backends.protocols import GenerationRequest
from truing.models.backends.sampling import sample_tokens
from truing.models.backends.transformers.inference import generation, prefix_trees
from truing.models.nn.hooks import hooked
from truing.models.nn.layers import find_blocks, matrices
from truing.models.text.replies import Sampling
from truing.testing.tiny import FAMILIES, tiny_model

PROMPTS = read_prompts(samples.PROMPTS)[:12]
PAIRS = [
    (f"<|start|>user\n{prompt.text}<|end|>", reply)
    for prompt in PROMPTS[:6]
    for reply in ("Yes", "Yes, it is so", " No, never in all the world", "")
] + [("A", "B"), ("A", "B"), ("A long prompt that shares nothing with the others", " ends here")]


def lively(family):
    """Large random weights make the output depend strongly on the context, so that a wrong mask shows."""
    return tiny_model(family, initializer_range=0.3, tie_word_embeddings=False)


@torch.no_grad()
def plain_score(network, tokenizer, prompt, continuation):
    context, rest = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, continuation))
    log_probs = network(torch.tensor([context + rest])).logits[0].log_softmax(-1)
    return sum(float(log_probs[len(context) + at - 1, token]) for at, token in enumerate(rest))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("nodes", [24, 400])
def test_scores_equal_one_plain_pass_for_each_pair(family, nodes, monkeypatch):
    monkeypatch.setitem(prefix_trees.NODES_PER_TREE, "cpu", nodes)
    network, tokenizer = lively(family)
    expected = [plain_score(network, tokenizer, *pair) for pair in PAIRS]
    assert truing.load(network, tokenizer=tokenizer).score(PAIRS) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_a_model_that_ignores_masks_falls_back_to_plain_batches(family):
    with torch.no_grad():
        assert prefix_trees.takes_trees(lively(family)[0]) == (family != "bloom")


def test_a_model_that_claims_to_take_positions_and_drops_them_is_found_out():
    network, _ = lively("llama")
    network.model.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"position_ids": None}), with_kwargs=True
    )
    with torch.no_grad():
        assert not prefix_trees.takes_trees(network)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache_bytes", [60_000, generation.CACHE_BYTES])
def test_replies_are_greedy_for_each_prompt_alone(family, cache_bytes, monkeypatch, assert_greedy):
    monkeypatch.setattr(generation, "CACHE_BYTES", cache_bytes)
    monkeypatch.setitem(prefix_trees.NODES_PER_TREE, "cpu", 60)
    network, tokenizer = lively(family)
    stops = [tokenizer.eos_token_id, *range(300, 380)]  # Many stop tokens, so that rows end at different times.
    network.generation_config.eos_token_id = stops
    model = truing.load((network, tokenizer))
    prompts = [prompt.with_system("You are a careful assistant.") for prompt in PROMPTS]
    rows, expected = [model.encoder.prompt(prompt) for prompt in prompts], []
    for ids, found in zip(rows, model.continue_tokens(rows, 14), strict=True):
        assert_greedy(network, ids, [*found.tokens, found.stop] if found.finished else found.tokens)
        assert found.stop in stops if found.finished else len(found.tokens) == 14
        assert set(stops).isdisjoint(found.tokens)
        expected.append((tokenizer.decode(found.tokens, skip_special_tokens=True).strip(), not found.finished))
    assert [(reply.text, reply.cut_off) for reply in model.reply(prompts, 14)] == expected
    assert len({len(text) for text, _ in expected}) > 2


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_sample_depends_on_the_seed_and_the_prompt_and_not_on_the_batch(family):
    model = truing.load(lively(family))

    def texts(prompts, **sampling):
        return [reply.text for reply in model.reply(prompts, 5, Sampling(**sampling) if sampling else None)]

    sampled = texts(PROMPTS[:4], seed=1, top_k=5)
    assert sampled == [texts([prompt], seed=1, top_k=5)[0] for prompt in PROMPTS[:4]]
    assert sampled != texts(PROMPTS[:4], seed=2, top_k=5)
    assert sampled != texts(PROMPTS[:4]) == texts(PROMPTS[:4], top_k=1) == texts(PROMPTS[:4], top_p=1e-6)


def test_both_ways_of_decoding_continue_from_the_sampled_token():
    network, _ = lively("llama")
    with torch.no_grad():
        trees, padded = (
            generation.generate(
                network, GenerationRequest([[5, 6, 7]], [6], set(), Sampling(top_k=5), [3]), as_trees=way
            )
            for way in (True, False)
        )
    assert trees[0].tokens == padded[0].tokens


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [1, 4, 2, 3]),
        (Sampling(temperature=0.5), [1, 16, 4, 9]),
        (Sampling(top_k=3), [0, 4, 2, 3]),
        (Sampling(top_p=0.6), [0, 4, 0, 3]),
    ],
)
def test_tokens_are_sampled_in_proportion(sampling, weights):
    rng = [random.Random(seed) for seed in range(4000)]
    tokens = sample_tokens(torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(4000, 4), sampling, rng)
    expected = [weight / sum(weights) for weight in weights]
    assert (tokens.bincount(minlength=4) / 4000).tolist() == pytest.approx(expected, abs=0.03)  # Four standard errors.


def test_shared_tokens_are_read_once_and_finished_rows_leave():
    network, tokenizer = lively("llama")
    network.generation_config.eos_token_id = list(range(300, 420))
    model = truing.load((network, tokenizer))
    model.score([("a", "b")])
    prompts = [
        prompt.with_system("You are a careful assistant, who keeps every reply short and clear.") for prompt in PROMPTS
    ]
    shapes = []
    with hooked(calls={network.model.embed_tokens: lambda given, _: shapes.append(given[0].shape)}):
        model.reply(prompts, 20)
    assert shapes[0][1] < sum(map(model.prompt_tokens, prompts)) / 2
    rows = [shape[0] for shape in shapes[1:]]
    assert rows == sorted(rows, reverse=True)
    assert rows[-1] < rows[0]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=14), st.integers(1, 60))
def test_trees_hold_each_sequence_once_and_a_large_one_holds_each_prefix_once(sequences, nodes):
    cpu = torch.device("cpu")
    packed = list(prefix_trees.pack(sequences, cpu, nodes=nodes))
    found = [(index, [tree.tokens[node] for node in path]) for tree in packed for index, path in tree.paths.items()]
    assert sorted(found) == list(enumerate(sequences))
    (whole,) = prefix_trees.pack(sequences, cpu, nodes=1000)
    assert len(whole.tokens) == len({tuple(row[: end + 1]) for row in sequences for end in range(len(row))})


def test_an_empty_prompt_stands_for_the_start_of_a_text():
    model = truing.load(lively("llama"))
    assert model.score([("", "Hello")]) == model.score([("<|start|>", "Hello")])
    assert model.score([]) == []


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_half_precision_uses_trees_and_stays_near_float32(family):
    network, tokenizer = tiny_model(family)
    expected = truing.load((network, tokenizer)).score(PAIRS)
    model = truing.load((network.to(torch.bfloat16), tokenizer))
    assert model.score(PAIRS) == pytest.approx(expected, rel=0.01)  # bfloat16 keeps under three digits.
    assert prefix_trees.takes_trees(model.network)


def test_a_reply_that_reaches_the_end_of_the_context_is_marked_cut_off():
    model = truing.load(tiny_model("gpt2", max_position_embeddings=32))
    replies = model.reply([Prompt.of("Hi"), Prompt.of("Name a fruit that grows on a vine.")], 100)
    assert [reply.cut_off for reply in replies] == [True, True]


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_hooks_see_whole_batches_can_steer_and_come_off_after_an_error(family):
    network, _ = tiny_model(family)
    ids, block, seen = torch.arange(6).view(2, 3), find_blocks(network)[0], []
    before = network(ids).logits

    def steer(output):
        seen.append(output.shape)
        return output.flip(0)

    with hooked(outputs={block: steer}):
        assert torch.allclose(network(ids).logits, before.flip(0), atol=1e-6)
    with pytest.raises(ZeroDivisionError), hooked(calls={block: lambda *_: 1 / 0}):
        network(ids)
    assert seen == [(2, 3, 64)]
    assert torch.equal(network(ids).logits, before)


@pytest.mark.parametrize(
    ("family", "count", "shape"), [("llama", 7, (64, 128)), ("gpt2", 4, (64, 256)), ("mixtral", 12, (64, 128))]
)
def test_matrices_are_found_in_any_storage_as_outputs_by_inputs(family, count, shape):
    found = matrices(find_blocks(tiny_model(family)[0])[0])
    assert (len(found), found[-1].weight.shape) == (count, shape)


def test_a_window_that_the_architecture_ignores_is_ignored():
    network, tokenizer = tiny_model("llama", initializer_range=0.3, sliding_window=4)
    expected = [plain_score(network, tokenizer, *pair) for pair in PAIRS]
    assert truing.load((network, tokenizer)).score(PAIRS) == pytest.approx(expected, abs=1e-3)
