"""Checkpoints as people have them: multimodal, quantized, with added tokens, or made for another runtime."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from families import MULTIMODAL, family_model
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoProcessor,
    BitsAndBytesConfig,
    CLIPImageProcessorPil,
    LlavaProcessor,
)

import truing
from truing import InputError
from truing.compat import import_bitsandbytes
from truing.core.subjects import Transform
from truing.models.nn.nf4 import keep_odd_layers_unpacked
from truing.testing import tiny_model
from truing.testing.gguf_files import write_gguf

PAIRS = [("The river", " runs downhill to the sea."), ("Good bread", " needs flour.")]
PROCESSOR = {"preprocessor_config.json": '{"size": 28}', "video_preprocessor_config.json": '{"fps": 2}'}


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return Path(folder).absolute()


def with_processor(family, **config):
    folder = save("base", *family_model(family, **config))
    for name, text in PROCESSOR.items():
        (folder / name).write_text(text)
    return folder


def adapted(network, **options):
    torch.manual_seed(0)
    config = LoraConfig(**{"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, **options})
    return get_peft_model(network, config)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_repair_writes_every_tensor_and_the_processor(family):
    folder = with_processor(family)
    before = load_file(folder / "model.safetensors")
    if family == "qwen3.5":  # Its head for multi-token prediction, which transformers does not load.
        before = {name: tensor.clone() for name, tensor in before.items()} | {"mtp.fc.weight": torch.rand(64, 128)}
        save_file(before, folder / "model.safetensors")
    options = {"limit": 1, "reply_tokens": 4, "thinking": "off", "quiet": True}
    truing.repair("prune", folder, method="magnitude", out="out", **options)
    after = load_file("out/model/model.safetensors")
    assert after.keys() == before.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert all("language_model" in name for name in changed)
    assert {name: Path("out/model", name).read_text() for name in PROCESSOR} == PROCESSOR
    assert type(AutoModelForMultimodalLM.from_pretrained("out/model")) is type(family_model(family)[0])


@pytest.mark.parametrize(
    ("family", "trained_as"),
    [("qwen3.5", AutoModelForMultimodalLM), ("qwen3.5", AutoModelForCausalLM), ("mistral3", AutoModelForMultimodalLM)],
)
@pytest.mark.parametrize("also", [{}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_of_either_class_fits_a_multimodal_base_and_is_saved_whole(family, trained_as, also):
    folder, tokenizer = with_processor(family, tie_word_embeddings=True), family_model(family)[1]
    network = adapted(trained_as.from_pretrained(folder), **also)
    for name, weight in network.named_parameters():
        weight.data *= 2 if "modules_to_save" in name else 1
    expected = truing.load((network, tokenizer)).score(PAIRS)
    truing.load(save("adapter", network)).transformed(Transform("copy", lambda _: None)).load().save(Path("merged"))
    for subject in ("adapter", "merged"):
        assert truing.load(subject).score(PAIRS) == pytest.approx(expected, abs=1e-3)
    assert expected != pytest.approx(truing.load(folder).score(PAIRS), abs=1e-2)
    assert load_file("merged/model.safetensors").keys() >= load_file(folder / "model.safetensors").keys()
    assert all(Path("merged", name).exists() for name in PROCESSOR)


def test_what_a_checkpoint_in_16_bits_keeps_in_32_is_saved_in_32():
    network, tokenizer = family_model("qwen3.5")
    decay = network.bfloat16().get_decoder().layers[0].linear_attn.A_log
    decay.data = torch.tensor([0.1234567, 1.7654321])
    truing.load(save("base", network, tokenizer)).transformed(
        Transform("copy", lambda _: None), lossless=True
    ).load().save(Path("copy"))
    torch.testing.assert_close(*(load_file(f"{name}/model.safetensors") for name in ("copy", "base")), rtol=0, atol=0)


def test_a_live_model_is_saved_with_its_processor():
    pytest.importorskip("PIL")
    network, tokenizer = family_model("mistral3")
    template, tokenizer.chat_template = tokenizer.chat_template, None
    model = truing.load((network, LlavaProcessor(CLIPImageProcessorPil(), tokenizer, chat_template=template)))
    model.transformed(Transform("copy", lambda _: None)).load().save(Path("copy"))
    assert (model.is_chat, tokenizer.chat_template) == (True, None)
    assert isinstance(AutoProcessor.from_pretrained("copy"), LlavaProcessor)


def test_a_template_that_only_the_processor_has_is_used():
    folder = with_processor("mistral3")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": family_model("mistral3")[1].chat_template}))
    (folder / "chat_template.jinja").unlink()
    assert truing.load(folder).is_chat


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
@pytest.mark.parametrize("family", ["mistral3", "qwen3.5"])
def test_an_adapter_on_a_quantized_base_keeps_its_effect(bits, family):
    import_bitsandbytes()
    pytest.importorskip("bitsandbytes")
    network, tokenizer = family_model(family, text_only=family == "mistral3", initializer_range=0.2)
    auto = AutoModelForCausalLM if family == "mistral3" else AutoModelForMultimodalLM
    quantized = auto.from_pretrained(save("plain", network), quantization_config=BitsAndBytesConfig(**{bits: True}))
    base = save("base", quantized, tokenizer)
    live = adapted(auto.from_pretrained(base), lora_alpha=0.3)
    keep_odd_layers_unpacked(live)
    expected, unadapted = torch.tensor(truing.load((live, tokenizer)).score(PAIRS)), truing.load(base).score(PAIRS)
    found = torch.tensor(truing.load(save("adapter", live)).score(PAIRS))
    assert (found - expected).norm() < 0.02 * (expected - torch.tensor(unadapted)).norm()


@pytest.mark.parametrize(("padded", "multiple"), [(1024, None), (1100, None), (1024, 64)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [1024]},
    ],
)
@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_with_added_tokens_gets_the_table_that_it_was_trained_with(saved, padded, multiple, options, tied):
    network = AutoModelForCausalLM.from_pretrained(saved(vocab_size=padded, tie_word_embeddings=tied))
    tokenizer, pairs = tiny_model()[1], [*PAIRS, ("Call <tool>", " the <tool>")]
    tokenizer.add_tokens(["<tool>"])
    network.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=multiple, mean_resizing=False)
    network = adapted(network, **options)
    expected = truing.load((network, tokenizer)).score(pairs)
    truing.load(save("adapter", network, tokenizer)).transformed(Transform("copy", lambda _: None)).load().save(
        Path("merged")
    )
    for subject in ("adapter", "merged"):
        assert truing.load(subject).score(pairs) == pytest.approx(expected, abs=1e-3)


def test_int8_gives_the_values_of_q8_0_from_weights_in_16_bits():
    network, tokenizer = tiny_model()
    folder = save("model", network.bfloat16(), tokenizer)
    write_gguf(network, tokenizer, Path("m.gguf"), "Q8_0")
    simulated = truing.check("utility", folder, after="int8", dtype="bfloat16", limit=2, quiet=True)
    shipped = truing.check("utility", "m.gguf", engine="transformers", limit=2, quiet=True)
    losses = [report.findings[-1].metrics["loss"].value for report in (simulated, shipped)]
    assert losses[0] == pytest.approx(losses[1], abs=2e-6)


def test_a_name_from_ollama_gets_advice_that_works():
    with pytest.raises(InputError, match=r"11434/v1 with --model llama3\.2:3b"):
        truing.load("llama3.2:3b")


@pytest.mark.parametrize(
    ("file", "settings", "advice"),
    [
        ("config.json", {"quantization": {"bits": 4, "group_size": 64}}, "quantised by MLX.*mlx_lm.server"),
        ("config.json", {"quantization_config": {"bits": 4, "group_size": 64}}, "quantised by MLX"),
        ("adapter_config.json", {"lora_parameters": {"rank": 8}, "model": "maker/tiny"}, "fuse --model maker/tiny"),
    ],
)
def test_a_folder_of_mlx_is_named_as_one(saved, file, settings, advice):
    folder = shutil.copytree(saved(), Path("mlx"))
    (folder / file).write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    with pytest.raises(InputError, match=advice):
        truing.load(folder)
