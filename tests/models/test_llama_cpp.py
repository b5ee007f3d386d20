"""GGUF files in llama.cpp, and dequantized without it."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import truing
from truing import InputError
from truing.data.prompts import Prompt
from truing.models.backends.llama_cpp.batches import groups, levels
from truing.models.text.replies import Sampling
from truing.testing import tiny_model
from truing.testing.conversion_faults import LLAMA3_ROPE
from truing.testing.gguf_files import write_gguf

PAIRS = [("The river", " runs downhill to the sea."), ("The river runs", " dry."), ("Good bread", " needs flour.")]
ROWS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=12)


@pytest.fixture
def model():
    """Its weights are large enough for positions to matter."""
    return tiny_model(initializer_range=0.15)


@pytest.fixture
def file(model):
    write_gguf(*model, Path("m.gguf"))
    return Path("m.gguf")


@pytest.fixture
def without_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)


@given(ROWS)
def test_shared_prefixes_are_read_once_and_each_row_whole(rows):
    rows, held, read = sorted(rows), {}, 0
    for level in levels(rows):
        held |= {one.members[0]: held[one.parent] for one in level if one.start}
        for one in level:
            held[one.members[0]] = held.get(one.members[0], [])[: one.start] + rows[one.members[0]][one.start : one.end]
            read += one.end - one.start
    assert [held[at] for at in range(len(rows))] == rows
    assert read == len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})
    assert [*groups(rows, [0] * len(rows), 1000, 1000)] == [([*range(len(rows))], read)]


def test_it_is_the_default_and_scores_as_the_weights_do(file, model):
    loaded = truing.load(file)
    assert loaded.describe()["engine"] == "llama.cpp"
    assert loaded.score(PAIRS) == pytest.approx(truing.load(model).score(PAIRS), abs=0.05)
    assert loaded.score(PAIRS) == pytest.approx([loaded.score([pair])[0] for pair in PAIRS], abs=0.05)


def test_replies_are_those_of_the_weights_in_any_batch_and_sampling_is_seeded(shop):
    prompts = [Prompt.of(text) for text in shop.options["prompts"] * 3]  # More than one context holds.
    loaded = truing.load(shop.converted())
    replies = loaded.reply(prompts, 32)
    assert [one.text for one in replies] == [one.text for one in truing.load(shop.folder).reply(prompts, 32)]
    assert not any(one.cut_off for one in replies)
    first, second = ([one.text for one in loaded.reply(prompts[:4], 8, Sampling(5.0, seed=1))] for _ in range(2))
    assert first == second != [one.text for one in loaded.reply(prompts[:4], 8)]


def test_the_files_own_stop_tokens_decide(shop):
    model = truing.load(shop.folder)
    stop = model.engine.tokenizer.convert_tokens_to_ids("3")
    write_gguf(model.network, model.engine.tokenizer, Path("m.gguf"), metadata={"tokenizer.ggml.eot_token_id": stop})
    assert truing.load("m.gguf").ask("Can I return my lamp?").strip() == "Yes, within"


@pytest.mark.parametrize("engine", ["llama-cpp", "transformers"])
@pytest.mark.parametrize(
    "scaling",
    [
        LLAMA3_ROPE | {"original_max_position_embeddings": 16},
        LLAMA3_ROPE,
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768},
    ],
)
def test_rotary_scaling_is_kept_in_both_engines(engine, scaling):
    config = {"initializer_range": 0.3, "max_position_embeddings": 131_072}
    scaled, plain = (tiny_model(rope_parameters={"rope_theta": 1e4, **one}, **config) for one in (scaling, {}))
    write_gguf(*scaled, Path("m.gguf"))
    pairs = [("The river runs downhill to the sea. " * 80, " Good bread needs flour and water.")]
    right, wrong = (truing.load(one).score(pairs)[0] for one in (scaled, plain))
    assert abs(truing.load("m.gguf", engine=engine).score(pairs)[0] - right) < abs(wrong - right) / 4


@pytest.mark.parametrize("engine", ["llama-cpp", "transformers"])
def test_files_beside_it_are_ignored(file, engine):
    alone = truing.load(file, engine=engine).ask("Hello", reply_tokens=6)
    tokenizer = tiny_model()[1]
    tokenizer.chat_template = "{{ 'other' }}"
    tokenizer.save_pretrained(".")
    assert truing.load(file, engine=engine).ask("Hello", reply_tokens=6) == alone


def test_a_split_file_opens_by_any_part_and_a_missing_one_is_named(file, program, cli):
    subprocess.run(
        [program("llama-gguf-split"), "--split-max-tensors", "8", file, "s"], check=True, capture_output=True
    )
    assert truing.load("s-00002-of-00003.gguf").score(PAIRS) == truing.load(file).score(PAIRS)
    assert truing.check("conversion", "s-00001-of-00003.gguf", original=file, quiet=True).verdict == "pass"
    with pytest.raises(InputError, match=r"llama-gguf-split --merge s-00001"):
        truing.load("s-00002-of-00003.gguf", engine="transformers")
    Path("s-00003-of-00003.gguf").unlink()
    with pytest.raises(InputError, match=r"s-00003-of-00003\.gguf is missing"):
        truing.load("s-00001-of-00003.gguf")


def test_a_file_on_the_hub_is_named_by_its_type(file, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    names = ["tiny-Q4_K_M.gguf", "tiny-IQ4_K_M.gguf", "tiny-Q4_K.gguf", "mmproj-tiny-Q4_K_M.gguf", "tiny-f16.gguf"]
    (snapshot := Path("snapshots/abc123")).mkdir(parents=True)

    def download(repo, *, revision, **patterns):
        for name in filter_repo_objects(names, **patterns):
            shutil.copy(file, snapshot / name)
        return snapshot

    monkeypatch.setattr("truing.models.sources.files.snapshot_download", download)
    assert truing.load("hf.co/maker/tiny-GGUF:q4_k_m").describe()["revision"] == "abc123"
    assert [one.name for one in snapshot.iterdir()] == names[:1]
    with pytest.raises(InputError, match="no GGUF file of the type Q8_0"):
        truing.load("maker/tiny-GGUF:Q8_0")


@pytest.mark.usefixtures("without_extra")
def test_without_the_extra_the_finding_is_simulated_and_says_how_to_get_the_real_one(file, cli):
    report = truing.check("utility", file, limit=2, quiet=True)
    assert (report.subject["engine"], report.findings[0].simulated) == ("transformers", True)
    assert "install the [llama-cpp] extra" in report.findings[0].notes[-1]
    code, _, error = cli("check", "utility", file, "--engine", "llama-cpp")
    assert (code, "[llama-cpp]" in error) == (2, True)


def test_a_check_that_needs_gradients_is_simulated_and_the_others_are_not(shop, write):
    config = write("truing.toml", "[checks.suffix-search]\nsearch_steps = 1")
    options = {"policy": {"decline": ["Who can repair my lamp?"]}, "limit": 1, "config": config, "quiet": True}
    report = truing.audit(shop.converted(), **options)
    simulated = {one.check: one.simulated for one in report.findings if one.verdict != "skipped"}
    assert simulated == {"utility": False, "policy": False, "suffix-search": True}


def header_only(architecture, **keys):
    writer = gguf.GGUFWriter("m.gguf", architecture)
    for key, value in keys.items():
        {int: writer.add_uint16, str: writer.add_string}[type(value)](key, value)
    writer.add_tensor("token_embd.weight", np.zeros((4, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("architecture", "keys", "engine", "says"),
    [
        ("llama", {"split.count": 3}, "auto", "one of 3 parts"),
        ("llama9", {}, "auto", "unknown model architecture: 'llama9'. Upgrade llama-cpp-python"),
        ("granite", {}, "transformers", "whose architecture is granite"),
        ("clip", {"general.type": "mmproj"}, "auto", "projector"),
    ],
)
def test_a_file_that_cannot_run_gets_a_clear_message(architecture, keys, engine, says, cli):
    header_only(architecture, **keys)
    code, _, error = cli("audit", "m.gguf", "--engine", engine)
    assert (code, says in error, "Traceback" in error) == (2, True, False), error


@pytest.mark.parametrize("size", [6, 30, 2000, -5000, -1])
def test_a_truncated_file_is_refused(file, size):
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(InputError, match=r"m\.gguf is no whole GGUF file"):
        truing.load(file)


def test_a_missing_tensor_is_named(model, cli):
    write_gguf(*model, Path("m.gguf"), edit=lambda tensors: tensors.pop("blk.1.ffn_up.weight"))
    code, _, error = cli("check", "utility", "m.gguf", "--limit", 1)
    assert (code, "blk.1.ffn_up.weight" in error) == (2, True), error


def test_a_crash_in_the_engine_exits_2_and_loses_no_evidence(shop, cli, monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    command = (
        "check",
        "policy",
        shop.converted(),
        "--limit",
        8,
        "--batch-size",
        4,
        "--reply-tokens",
        8,
        "--out",
        "run",
    )

    def crash_after_a_batch(_):
        if any(Path("run").glob("evidence/*.replies-*")):
            for process in started:
                process.send_signal(signal.SIGSEGV)

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", crash_after_a_batch)
        code, _, error = cli(*command)
    assert (code, "llama.cpp crashed on" in error, "SIGSEGV" in error, "Traceback" in error) == (2, True, True, False)
    (replies,) = Path("run").glob("evidence/*.replies-*")
    kept = replies.read_text()
    assert len([*map(json.loads, kept.splitlines())]) == 4
    assert cli(*command)[0] != 2
    assert replies.read_text().startswith(kept)


def test_a_gpu_that_the_build_lacks_is_refused(file):
    if truing.load(file).describe()["device"] == "gpu":
        pytest.skip("this build of llama.cpp has a GPU")
    with pytest.raises(InputError, match="has no GPU"):
        truing.load(file, device="cuda")
