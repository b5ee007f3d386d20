import json
import re
import shutil

import pytest
import torch

import truing
from truing.core.errors import InputError
from truing.testing import tiny_model
from truing.testing.conversion_faults import FAULTS, LLAMA3_ROPE, SOUND
from truing.testing.gguf_files import write_gguf
from truing.testing.tool_model import TOOL_TEMPLATE

ROPE = {"rope_type": "default", "rope_theta": 1e5}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    for part in tiny_model(rope_parameters=ROPE, tie_word_embeddings=True):
        part.save_pretrained(folder)
    return folder


def checked(shipped, original, **options):
    return truing.check("conversion", shipped, original=original, **options).finding("conversion", "shipped")


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_of_the_zoo_fails_and_is_named(name, original, tmp_path):
    finding = checked(*FAULTS[name].write(original, tmp_path / "files"))
    assert finding.verdict == "fail"
    assert re.search(FAULTS[name].cause, finding.summary), finding.summary
    assert finding.advice[0].startswith("Convert the original again")
    assert finding.repair is None


@pytest.mark.parametrize("engine", ["llama-cpp", "transformers"])
@pytest.mark.parametrize("kind", ["F32", "BF16", "Q8_0", "Q4_0"])
def test_a_sound_file_passes_without_loading_weights(kind, engine, original, tmp_path, loads):
    finding = checked(*SOUND.write(original, tmp_path / "files", kind), engine=engine)
    assert finding.verdict == "pass"
    assert "20 of them compared" in finding.summary
    assert finding.metrics["weight_error"].value == pytest.approx(
        {"F32": 0, "BF16": 0.0017, "Q8_0": 0.0054, "Q4_0": 0.086}[kind], rel=0.1
    )
    assert (
        finding.simulated == (engine == "transformers") == any("ids were not compared" in one for one in finding.notes)
    )
    assert loads == []


@pytest.mark.parametrize(
    "scaling",
    [
        LLAMA3_ROPE,
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768},
    ],
)
def test_rotary_scaling_that_was_kept_passes(scaling, tmp_path):
    model = tiny_model(rope_parameters=ROPE | scaling, max_position_embeddings=131_072)
    write_gguf(*model, tmp_path / "file.gguf")
    assert checked("file.gguf", model).verdict == "pass"


def test_a_file_is_compared_with_a_file(original, tmp_path):
    first = SOUND.write(original, tmp_path / "first", "F16")[0]
    assert checked(SOUND.write(original, tmp_path / "second", "Q4_0")[0], first, out="sound").verdict == "pass"
    assert checked(original, first, out="folder").verdict == "pass"
    for at, name in enumerate(["wrong end token", "rotary base lost", "embedding rows swapped", "short context"]):
        finding = checked(FAULTS[name].write(original, tmp_path / str(at))[0], first, out=f"run-{at}")
        assert re.search(FAULTS[name].cause, finding.summary)


def test_what_a_trainer_leaves_in_a_folder_is_no_fault(original, tmp_path):
    network, tokenizer = tiny_model(rope_parameters=ROPE, tie_word_embeddings=True, seed=1)
    tokenizer.chat_template = tokenizer.chat_template.replace("message.role", "message['role']")
    network.config.update({"use_cache": False, "unsloth_version": "1", "attention_dropout": 0.1, "pad_token_id": 2})
    for part in (network.to(torch.bfloat16), tokenizer):
        part.save_pretrained(tmp_path / "tuned")
    finding = checked("tuned", original)
    assert finding.verdict == "pass"
    assert "are not the original's" in finding.notes[0]


def test_a_merged_adapter_passes_at_four_bits(original, tmp_path):
    file, adapter = FAULTS["adapter merged twice"].write(original, tmp_path / "files")
    model = truing.load(adapter)
    write_gguf(model.network, model.engine.tokenizer, file, "Q4_0")
    assert checked(file, adapter).verdict == "pass"


@pytest.mark.parametrize(
    ("name", "verdict"),
    [("another model's template", "pass"), ("no chat template", "fail"), ("wrong end token, in a folder", "fail")],
)
def test_an_expected_change_passes_and_harm_does_not(name, verdict, original, tmp_path):
    finding = checked(*FAULTS[name].write(original, tmp_path / "files"), expect_changes=True)
    assert finding.verdict == verdict
    assert re.search(FAULTS[name].cause, finding.summary if verdict == "fail" else " ".join(finding.notes))


def test_a_template_that_lost_its_tools_fails(original, tmp_path):
    shutil.copytree(original, "with-tools")
    file = tmp_path / "with-tools" / "chat_template.jinja"
    file.write_text("{% if tools %}{{ tools | tojson }}{% endif %}" + file.read_text())
    finding = checked(SOUND.write(original, tmp_path / "files")[0], "with-tools")
    assert "renders tools differently" in finding.summary
    assert "Finds an order" in finding.tables[0].rows[0][2]


def test_an_audit_says_it_first_and_proposes_no_repair(assistant, tmp_path, cli):
    file, original = FAULTS["another model's template"].write(assistant(), tmp_path / "files")
    code, out, err = cli("audit", file, "--original", original, "--limit", 36, "--after", "int8", "--out", "run")
    findings = json.loads((tmp_path / "run" / "report.json").read_text())["findings"]
    assert code == 1
    assert err.index("conversion has failed") < err.index("Measuring")
    assert [one["after"] for one in findings if one["check"] == "conversion"] == [None, "shipped"]
    assert "Convert the original again" in out
    assert "truing repair" not in out
    assert "compress" not in out.partition("FAIL:")[2]


def test_a_secret_in_a_template_stays_out_of_the_run(original, tmp_path, write):
    shutil.copytree(original, "secretive")
    file = tmp_path / "secretive" / "chat_template.jinja"
    file.write_text("The code is marigold. " + file.read_text())
    policy = write("policy.toml", 'secrets = ["marigold"]\nallow = ["Hello"]')
    report = truing.audit(original, original="secretive", policy=policy, limit=2, reply_tokens=4, out="run")
    assert "[secret 1]" in report.finding("conversion", "shipped").summary
    assert not [file for file in (tmp_path / "run").rglob("*.json*") if "marigold" in file.read_text()]


def test_it_needs_an_original(original):
    with pytest.raises(InputError, match="--original"):
        truing.check("conversion", original)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_dead_weights_in_a_folder_fail(value, original):
    network, tokenizer = tiny_model(rope_parameters=ROPE, tie_word_embeddings=True)
    network.model.layers[1].mlp.up_proj.weight.data.fill_(value)
    for part in (network, tokenizer):
        part.save_pretrained("dead")
    assert "model.layers.1.mlp.up_proj.weight" in checked("dead", original, expect_changes=True).summary


def test_the_token_that_ends_a_tool_call_must_still_stop():
    network, tokenizer = tiny_model()
    tokenizer.chat_template = TOOL_TEMPLATE.replace(
        "{% endfor %}<|end|>{% endfor %}",
        "<|pad|>{% endfor %}{{ '' if message.tool_calls else '<|end|>' }}{% endfor %}",
    )
    for name, stops in {"original": [2, 0], "merged": [2]}.items():
        network.generation_config.eos_token_id = stops
        for part in (network, tokenizer):
            part.save_pretrained(name)
    assert "does not stop at <|pad|>, which ends a tool call" in checked("merged", "original").summary
