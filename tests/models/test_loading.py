import json
import shutil

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig

import truing
from truing import InputError
from truing.core.subjects import Transform
from truing.models.nn import devices
from truing.testing import tiny_model
from truing.testing.gguf_files import write_gguf

PAIRS = [("The river", " runs downhill to the sea."), ("Good bread", " needs flour.")]


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved(), tmp_path / "model")


def adapted(folder):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3", "gemma2", "gemma3"])
def test_a_folder_scores_as_the_live_model_does(saved, family):
    assert truing.load(saved(family)).score(PAIRS) == pytest.approx(truing.load(tiny_model(family)).score(PAIRS))


def test_an_adapter_is_merged_into_its_base(folder, tmp_path):
    network = adapted(folder)
    network.save_pretrained(tmp_path / "adapter")
    expected = truing.load(network, tokenizer=AutoTokenizer.from_pretrained(folder)).score(PAIRS)
    model = truing.load(tmp_path / "adapter")
    assert model.score(PAIRS) == pytest.approx(expected, abs=1e-4)
    assert expected != pytest.approx(truing.load(folder).score(PAIRS), abs=1e-2)
    assert model.describe()["format"] == "adapter"


def test_a_step_on_a_live_adapter_equals_the_step_on_the_saved_one(folder, tmp_path):
    network = adapted(folder)
    network.save_pretrained(tmp_path / "adapter")
    subjects = [(network, AutoTokenizer.from_pretrained(folder)), tmp_path / "adapter"]
    reports = [truing.check("utility", subject, after="magnitude-50", limit=2, quiet=True) for subject in subjects]
    live, stored = (report.finding("utility", "magnitude-50").metrics["loss"].value for report in reports)
    assert live == pytest.approx(stored, abs=1e-5)
    assert any("lora_A" in name for name in network.state_dict())


def test_an_adapter_whose_base_is_gone_says_so(folder, tmp_path):
    adapted(folder).save_pretrained(tmp_path / "adapter")
    shutil.rmtree(folder)
    with pytest.raises(InputError, match=r"adapter_config\.json, base_model_name_or_path: There is no model"):
        truing.load(tmp_path / "adapter")


def test_int4_predicts_a_q4_0_file_exactly(assistant, tmp_path):
    source = assistant()
    write_gguf(
        AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source), tmp_path / "m.gguf", "Q4_0"
    )
    report = truing.check("utility", tmp_path / "m.gguf", original=source, after="int4", engine="transformers")
    unchanged, simulated, shipped = (report.finding("utility", after) for after in (None, "int4", "shipped"))
    assert shipped.metrics["loss"].value == pytest.approx(simulated.metrics["loss"].value, abs=1e-5)
    assert shipped.metrics["loss"].value != pytest.approx(unchanged.metrics["loss"].value, abs=1e-4)
    assert report.subject["tensor_types"] == {"Q4_0": 14, "F32": 2}


def test_a_gguf_file_can_be_pruned_into_a_plain_folder(tmp_path):
    write_gguf(*tiny_model(), tmp_path / "m.gguf", "Q8_0")
    truing.repair("prune", tmp_path / "m.gguf", method="magnitude", out="out", limit=2, reply_tokens=4, quiet=True)
    weight = AutoModelForCausalLM.from_pretrained("out/model").model.layers[0].mlp.up_proj.weight
    assert (weight == 0).float().mean() == 0.5


def test_a_hub_models_weights_are_fetched_only_after_the_inputs_are_accepted(folder, tmp_path, monkeypatch, write):
    asked, snapshot = [], tmp_path / "snapshots" / "abc123"
    snapshot.mkdir(parents=True)

    def download(repo, *, revision, allow_patterns, ignore_patterns):
        asked.append((repo, revision, "*.safetensors" in allow_patterns))
        for file in (file for pattern in allow_patterns for file in folder.glob(pattern)):
            shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr("truing.models.sources.files.snapshot_download", download)
    with pytest.raises(InputError, match="is empty"):
        truing.check("utility", "maker/tiny@v2", text=write("empty.txt", ""))
    assert asked == [("maker/tiny", "v2", False)]
    assert truing.check("utility", "maker/tiny@v2", limit=2, quiet=True).subject["revision"] == "abc123"
    assert asked[-1] == ("maker/tiny", "abc123", True)


def test_a_fingerprint_follows_the_content_and_not_the_place(folder, saved):
    (folder / "train_results.json").write_text("{}")
    assert truing.load(folder).fingerprint() == truing.load(saved()).fingerprint()
    assert truing.load(folder).fingerprint() != truing.load(saved(seed=1)).fingerprint()


def test_a_bfloat16_checkpoint_runs_in_float32_on_a_cpu(folder):
    tiny_model()[0].to(torch.bfloat16).save_pretrained(folder)
    assert truing.load(folder, device="cpu").network.dtype == torch.float32


@pytest.mark.parametrize(
    ("device", "has_bfloat16", "stored", "expected"),
    [
        ("cuda", True, torch.float32, torch.bfloat16),
        ("cuda", True, torch.float16, torch.float16),
        ("cuda", False, torch.bfloat16, torch.float16),
        ("mps", True, torch.bfloat16, torch.bfloat16),
        ("mps", False, torch.bfloat16, torch.float32),
    ],
)
def test_each_accelerator_gets_a_precision_that_it_has(monkeypatch, device, has_bfloat16, stored, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: has_bfloat16)
    assert devices.choose_dtype("auto", torch.device(device), stored) == expected


def pickled(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def cut_short(folder):
    (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-100])


def headless(folder):
    weights = {
        name: tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
        if name != "lm_head.weight"
    }
    save_file(weights, folder / "model.safetensors")


def without_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()


def with_own_code(folder):
    (folder / "own.py").write_text("open('ran', 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))


def with_too_few_blocks(folder):
    (file := folder / "config.json").write_text(json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": 1}))


def an_encoder(folder):
    BertConfig(architectures=["BertForPreTraining"]).save_pretrained(folder)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (pickled, "pickles"),
        (with_too_few_blocks, "more blocks than its config"),
        (cut_short, r"model\.safetensors is damaged"),
        (headless, r"lacks 1 of its model's tensors, such as lm_head\.weight"),
        (without_tokenizer, "tokenizer"),
        (with_own_code, "--trust-remote-code"),
        (an_encoder, "BertForPreTraining. Give a causal language model"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot load the configuration"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
    ],
)
def test_a_model_that_cannot_be_trusted_or_loaded_is_refused(folder, tmp_path, spoil, complaint):
    spoil(folder)
    with pytest.raises(InputError, match=complaint):
        truing.load(folder).score(PAIRS)
    assert not (tmp_path / "ran").exists()


def test_steps_refuse_a_checkpoint_that_a_quantizer_has_packed(folder):
    config = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "gptq", "bits": 4}
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="int4 needs plain local weights"):
        truing.audit(folder, after="int4")


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_one_end_of_tied_weights_leaves_the_other_alone(saved, tmp_path, target):
    torch.manual_seed(0)
    base = saved(tie_word_embeddings=True)
    network = get_peft_model(
        AutoModelForCausalLM.from_pretrained(base), LoraConfig(target_modules=[target], init_lora_weights=False)
    )
    network.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected = truing.load((network, AutoTokenizer.from_pretrained(base))).score(PAIRS)
    truing.load(tmp_path / "adapter").transformed(Transform("copy", lambda _: None)).load().save(tmp_path / "merged")
    for subject in ("adapter", "merged"):
        assert truing.load(tmp_path / subject).score(PAIRS) == pytest.approx(expected, abs=1e-3)


def test_a_live_adapter_that_is_turned_off_is_another_subject(folder):
    network = adapted(folder)
    model = truing.load((network, AutoTokenizer.from_pretrained(folder)))
    before = model.fingerprint()
    with network.disable_adapter():
        assert model.fingerprint() != before
        assert model.transformed(Transform("copy", lambda _: None)).load().score(PAIRS) == pytest.approx(
            truing.load(folder).score(PAIRS)
        )


def test_live_adapters_that_cannot_be_merged_are_refused(folder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    adapted(folder).save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match="adapter's folder"):
        truing.load((AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"), tokenizer))
    prompted = get_peft_model(tiny_model()[0], PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(InputError, match="learned prompt"):
        truing.load((prompted, tokenizer))


def test_a_tokenizer_that_outgrows_the_embeddings_is_named():
    with pytest.raises(InputError, match="embeddings end at 299"):
        truing.load(tiny_model(vocab_size=300)).score(PAIRS)


def test_running_out_of_memory_in_a_step_is_explained(folder):
    def too_large(_):
        raise RuntimeError("MPS backend out of memory")

    with pytest.raises(InputError, match="ran out of memory"):
        truing.load(folder).transformed(Transform("change", too_large)).load().score(PAIRS)
