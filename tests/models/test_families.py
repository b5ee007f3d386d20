"""The engine and the training loop on today's architectures."""

import pytest
import torch
from families import TEXT, family_model
from torch.nn import functional

import truing
from truing.compression.calibration import CalibrationStream, input_squares
from truing.data import samples
from truing.data.prompts import Prompt, read_prompts
from truing.models.backends.protocols import GenerationRequest
from truing.models.backends.transformers.inference import cpu_attention, generation, scoring
from truing.models.backends.transformers.inference.prefix_cache import CachedPrefix
from truing.models.backends.transformers.inference.prefix_trees import takes_trees
from truing.models.nn.hooks import hooked
from truing.models.nn.layers import find_blocks, matrices, trainable_weights
from truing.models.text.tokenization import Tokens
from truing.testing import tiny_model
from truing.testing.customers import customer_rows
from truing.training.loop import train
from truing.training.objectives import next_token_loss
from truing.training.settings import TrainingConfig

PROMPTS = [prompt.with_system("Be brief.") for prompt in read_prompts(samples.PROMPTS)[:3]]
ROWS = [Tokens.joined([5, 6, 7, 8, 9, 10] + [11 + row] * (1 + row), [20 + row, 3, 40 + row]) for row in range(4)]


def lively(family, **config):
    return family_model(family, initializer_range=0.3, tie_word_embeddings=False, **config)


def plain_log_probs(network, row):
    logits = network(input_ids=torch.tensor([row.ids[:-1]]), use_cache=False).logits[0, [at - 1 for at in row.scored]]
    return -functional.cross_entropy(logits, torch.tensor([row.ids[at] for at in row.scored]), reduction="none")


@pytest.mark.parametrize("family", TEXT)
def test_a_saved_model_scores_and_writes_as_plain_passes_do(family, assert_greedy):
    network, tokenizer = lively(family)
    for part in (network, tokenizer):
        part.save_pretrained("model")
    model = truing.load("model")
    rows = [row for prompt in PROMPTS for row in model.encoder.choices(prompt, ["Yes", "No, never"])]
    with torch.no_grad():
        expected = [float(plain_log_probs(network, row).sum()) for row in rows]
    assert model.score_tokens(rows) == pytest.approx(expected, abs=2e-3)
    prompts = [model.encoder.prompt(prompt) for prompt in PROMPTS[:2]]
    for ids, found in zip(prompts, model.continue_tokens(prompts, 5), strict=True):
        assert len(found.tokens) == 5
        assert_greedy(network, ids, found.tokens)
    assert model.describe()["architecture"] == type(network).__name__


@pytest.mark.parametrize("family", [*(name for name in TEXT if name != "llama4"), "llama", "gpt2", "qwen2"])
def test_the_attention_of_wide_models_on_a_cpu_writes_the_same(family, assert_greedy, monkeypatch):
    monkeypatch.setattr(cpu_attention, "_MIN_WIDTH", 0)
    network = (lively(family) if family in TEXT else tiny_model(family, initializer_range=0.2))[0].eval()
    prompts, before = [[5, 6, 7], [5, 6, 8, 9, 10, 11], [4]], network.config.get_text_config()._attn_implementation
    with torch.no_grad():
        request = GenerationRequest(prompts, [20, 3, 12], set())
        generations = generation.generate(network, request, as_trees=takes_trees(network))
    assert network.config.get_text_config()._attn_implementation == before
    for ids, found in zip(prompts, generations, strict=True):
        assert_greedy(network, ids, found.tokens)


@pytest.mark.parametrize("as_trees", [True, False])
def test_a_reply_that_outgrows_its_first_budget_goes_on_unchanged(as_trees, assert_greedy):
    network, prompts = lively("mistral3", text_only=True)[0], [[5, 6, 7], [5, 6, 8, 9], [4]]
    limits = [lambda _: 30, lambda _: 3, lambda so_far: 40 if len(so_far.tokens) < 9 else 12]
    with torch.no_grad():
        generations = generation.generate(
            network, GenerationRequest(prompts, [3] * 3, set(), limits=limits), as_trees=as_trees
        )
    assert [len(found.tokens) for found in generations] == [30, 3, 12]
    for ids, found in zip(prompts, generations, strict=True):
        assert_greedy(network, ids, found.tokens)


@pytest.mark.parametrize("as_trees", [True, False])
@torch.no_grad()
def test_a_long_row_does_not_change_the_rotary_scaling_of_short_ones(as_trees, assert_greedy):
    network = lively("phi")[0]
    rows = [Tokens.joined(range(5, 5 + length), [7, 8]) for length in (10, 29, 31, 32, 50)]
    expected = [float(plain_log_probs(network, row).sum()) for row in rows]
    assert scoring.score(network, rows, as_trees=as_trees) == pytest.approx(expected, abs=1e-3)
    assert CachedPrefix(network, range(5, 12)).scores(rows).tolist() == pytest.approx(expected, abs=1e-3)
    generations = generation.generate(
        network, GenerationRequest([row.ids for row in rows], [6] * 5, set()), as_trees=as_trees
    )
    for row, found in zip(rows, generations, strict=True):
        assert len(found.tokens) == 6
        assert_greedy(network, row.ids, found.tokens)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gemma4", {"mlp.down_proj.weight"}),
        ("gemma3n", {"mlp.down_proj.weight"}),
        ("qwen3.5", {"mlp.down_proj.weight"}),
        ("phi", {"mlp.down_proj.weight"}),
        ("gpt-oss", {"mlp.experts.down_proj"}),
        ("granite4", {"block_sparse_moe.experts.down_proj", "shared_mlp.output_linear.weight"}),
        ("deepseek", {"mlp.down_proj.weight", "mlp.experts.down_proj", "mlp.shared_experts.down_proj.weight"}),
    ],
)
def test_down_is_the_output_of_every_mlp(family, expected):
    names = trainable_weights(family_model(family)[0], "down")
    assert {name.partition(".layers.")[2].partition(".")[2] for name in names} == expected
    assert not any("visual" in name or "vision" in name for name in names)


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-moe", "llama4"])
def test_experts_are_read_as_outputs_by_inputs(family):
    found = matrices(find_blocks(family_model(family)[0])[0])
    assert {one.weight.shape[1] for one in found if "experts.gate_up" in one.name} == {64}
    assert {one.weight.shape[0] for one in found if "experts.down" in one.name} == {64}


@pytest.mark.parametrize("weights", ["lora", "qlora"])
@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-moe", "granite4", "llama4"])
def test_lora_reaches_the_experts(family, weights):
    if weights == "qlora":
        pytest.importorskip("bitsandbytes")
    network = family_model(family)[0]
    before = {name: weight.clone() for name, weight in network.state_dict().items()}
    train(network, ROWS, next_token_loss, TrainingConfig(steps=2, learning_rate=1e-2, weights=weights, lora_rank=2))
    assert network.state_dict().keys() == before.keys()
    moved = {name for name, weight in network.state_dict().items() if not torch.equal(weight, before[name])}
    assert moved >= {name for name in before if name.endswith(("experts.gate_up_proj", "experts.down_proj"))} > set()
    assert any("q_proj" in name for name in moved)


@pytest.mark.parametrize("family", ["gemma4", "gemma3n", "gpt-oss", "granite4", "qwen3.5"])
def test_recomputing_changes_neither_the_loss_nor_its_gradient(family, monkeypatch):
    network = lively(family, **({"final_logit_softcapping": 2.0} if family == "gemma4" else {}))[0]
    weights = list(trainable_weights(network, "last-4").values())

    def gradient(loss):
        return loss.detach(), torch.autograd.grad(loss, weights, materialize_grads=True)

    expected = gradient(-torch.cat([plain_log_probs(network, row) for row in ROWS]).mean())
    monkeypatch.setattr("truing.models.nn.gradient_checkpointing.MAX_TOKENS_KEPT", 0)
    monkeypatch.setattr("truing.models.nn.gradient_checkpointing.LOGITS_PER_CHUNK", 6000)
    torch.testing.assert_close(gradient(next_token_loss(network, ROWS)), expected, rtol=1e-2, atol=2e-3)


def test_training_on_long_rows_keeps_no_logits_and_few_activations(monkeypatch):
    network = tiny_model(vocab_size=8192)[0]
    rows = [Tokens.joined([5], range(10 + row, 410 + row)) for row in range(4)]
    monkeypatch.setattr("truing.models.nn.gradient_checkpointing.LOGITS_PER_CHUNK", 2**20)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        next_token_loss(network, rows)
    assert sum(kept) < 1600 * 64 * 12  # A few copies of the hidden states, and a tenth of the logits.


def test_a_recomputed_block_keeps_the_attention_that_has_a_second_derivative(monkeypatch):
    network = tiny_model()[0]
    weight = find_blocks(network)[0].self_attn.q_proj.weight

    def curvature():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            (slope,) = torch.autograd.grad(next_token_loss(network, ROWS), weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)

    expected = curvature()
    monkeypatch.setattr("truing.models.nn.gradient_checkpointing.MAX_TOKENS_KEPT", 0)
    monkeypatch.setattr("truing.models.nn.gradient_checkpointing.LOGITS_PER_CHUNK", 6000)
    torch.testing.assert_close(curvature(), expected)


@pytest.mark.parametrize("family", ["gemma4", "gemma3n"])
@torch.no_grad()
def test_blocks_that_read_more_than_their_hidden_states_are_calibrated_on_what_they_get(family):
    network, windows, inputs = family_model(family)[0], torch.arange(5, 41).view(3, 12), []
    blocks, stream = find_blocks(network), CalibrationStream(network, windows)
    with hooked(calls={blocks[-1].mlp.down_proj: lambda given, _: inputs.append(given[0])}):
        network(input_ids=windows)
    for block in blocks[:-1]:
        stream.advance(block)
    found = stream.gather(blocks[-1], matrices(blocks[-1]), input_squares)["mlp.down_proj"]
    torch.testing.assert_close(found, inputs[0].square().sum((0, 1)))


@pytest.mark.parametrize("family", ["phi", "gemma3n"])
def test_rmu_finds_each_rows_states(family):
    options = {"data": customer_rows(3), "where": "customer_id=1041", "forget_target": 1e-9, "relearn": False}
    report = truing.repair("forget", family_model(family), method="rmu", steps=1, limit=1, out="out", **options)
    assert (report.folder / "model/model.safetensors").exists()


def test_the_cache_grows_with_the_spare_memory(monkeypatch):
    network, sizes = tiny_model()[0], []
    monkeypatch.setattr(generation, "CACHE_BYTES", 0)
    network.register_forward_pre_hook(lambda _, __, named: sizes.append(len(named["input_ids"])), with_kwargs=True)

    def widest(spare):
        monkeypatch.setattr(generation, "spare_memory", lambda *_: spare)
        truing.load((network, tiny_model()[1])).reply([Prompt.of(f"Say {number}") for number in range(12)], 3)
        return max(sizes)

    assert widest(10**5) < widest(10**7) == 12
