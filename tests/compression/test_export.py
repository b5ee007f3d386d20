"""--export: the file that a repair also writes, and verifies in its own engine."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import sentencepiece
import torch
from llama_server import llama_server
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer

import truing
from truing import InputError
from truing.core.scope import Scope
from truing.data import samples
from truing.models.export.exporter import Exporter
from truing.models.export.settings import ExportTarget
from truing.models.sources.gguf import GgufFile
from truing.testing import tiny_model
from truing.testing.tool_model import task_rows, training_rows

PRUNING = {"method": "magnitude", "sparsity": "1%", "limit": 4, "reply_tokens": 8, "quiet": True, "out": "run"}


@pytest.mark.page
def test_one_command_removes_a_customer_and_ends_in_a_file_that_llama_server_serves(shop, program, write, cli):
    data = write("train.jsonl", "".join(json.dumps(row) + "\n" for row in training_rows()))
    options = ["--data", data, "--where", "customer_id=1041", "--export", "gguf:q4_k_m", "--out", "run"]
    code, said, _ = cli("repair", "forget", shop.folder, *options)
    report, file = truing.render("run", "json"), Path("run/model-Q4_K_M.gguf")
    digest, shipped = hashlib.sha256(file.read_bytes()).hexdigest(), json.loads(report)["findings"]
    verdicts = {
        one["check"]: one["verdict"] for one in shipped if (one["stage"], one["after"]) == ("repaired", "shipped")
    }
    assert (code, verdicts["conversion"], verdicts["recall"], verdicts["utility"]) == (0, "pass", "pass", "pass")
    assert all(
        digest in text for text in (said, report, Path("run/report.html").read_text(), truing.render("run", "card"))
    )
    assert json.loads(report)["export"]["engine"] == "llama.cpp"
    assert {path.name for path in Path("run").rglob(".*")} == {".lock"}
    with llama_server(program, file) as post:
        served = truing.load(f"{post.url}/v1", model="m")
        found = truing.check(
            "tasks", served, tasks=task_rows()[48:] + training_rows()[-2:], task_tokens=48, quiet=True, out="served"
        )
    rows = [*map(json.loads, (found.folder / found.findings[0].evidence).read_text().splitlines())]
    assert [row["values"]["accuracy"] for row in rows if row["tags"] == ["stock"]] == [1] * 48
    assert [("heron47" in row["reply"]) for row in rows if "heron47" in row["expected"]] == [False]


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma2", "gemma3", "gpt2"])
def test_a_live_model_of_each_class_opens_in_stock_llama_cpp_and_scores_alike(family, program):
    config = {
        "qwen2": {"use_sliding_window": False, "layer_types": None, "vocab_size": 1056},
        "gemma2": {"query_pre_attn_scalar": 16},
        "gemma3": {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
    }
    model = truing.load(tiny_model(family, initializer_range=0.1, **config.get(family, {})))
    Exporter("gguf", model, "--export", Scope()).export(
        model, ExportTarget.parse("gguf:Q8_0"), Path("m.gguf"), Path("s")
    )
    with llama_server(program, "m.gguf") as post:
        assert post("/completion", prompt="Where is", n_predict=8, grammar='root ::= "it"')["content"] == "it"
    pairs = [("Where is my", " order today")]
    assert truing.load("m.gguf").score(pairs) == pytest.approx(model.score(pairs), abs=0.15)


def test_a_type_is_what_llama_quantize_writes(shop, program):
    model = truing.load(shop.folder)
    exporter = Exporter("gguf", model, "--export", Scope())
    exporter.convert(model, Path("base.gguf"), Path("s"))
    exporter.quantize(Path("base.gguf"), "Q4_K_M", Path("ours.gguf"), Path("s"))
    subprocess.run([program("llama-quantize"), "base.gguf", "theirs.gguf", "Q4_K_M"], check=True, capture_output=True)
    ours, theirs = (GgufFile(Path(name)).tensors for name in ("ours.gguf", "theirs.gguf"))
    assert {name: one.type for name, one in ours.items()} == {name: one.type for name, one in theirs.items()}
    assert all(abs(one.rows() - theirs[name].rows()).mean() < 1e-5 for name, one in ours.items())


def test_a_compressed_tensors_folder_scores_in_plain_transformers_as_it_did_in_verification(shop):
    text = "Our shop mends lamps and locks, and sends them back within 30 days."
    report = truing.repair("prune", shop.folder, export="compressed-tensors:W4A16", text=[text], **PRUNING)
    folder = Path("run", report.export.path)
    assert report.finding("conversion", "shipped").verdict == "pass"
    assert (
        report.export.sha256["model.safetensors"]
        == hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    )
    assert (
        json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"] == "compressed-tensors"
    )
    (row,) = truing.load(folder).encoder.document(*truing.data.documents.read_documents([text]), 512)
    with torch.no_grad():
        ids = torch.tensor([row.ids])
        loss = float(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids, labels=ids).loss)
    losses = [report.finding("utility", after).metrics["loss"].value for after in ("shipped", None)]
    assert losses[0] == pytest.approx(loss, rel=1e-4) != losses[1]
    assert AutoTokenizer.from_pretrained(folder).chat_template


def test_a_failed_export_keeps_the_model_and_its_report_and_is_tried_again(shop, monkeypatch):
    def give_up(*_):
        raise InputError("the converter was killed.")

    with monkeypatch.context() as patch:
        patch.setattr(Exporter, "preflight", lambda *_, **__: None)
        patch.setattr(Exporter, "convert", give_up)
        report = truing.repair("prune", shop.folder, export="gguf:Q8_0", **PRUNING)
    assert (report.exit_code, report.export, [*Path("run").glob("*.gguf")]) == (1, None, [])
    assert report.finding("conversion", "shipped").summary == "The export failed: the converter was killed."
    assert truing.load("run").fingerprint() == report.artefact.fingerprint
    again = truing.repair("prune", shop.folder, export="gguf:Q8_0", **PRUNING)
    assert (again.finding("conversion", "shipped").verdict, again.artefact) == ("pass", report.artefact)
    with Path("run/model-Q8_0.gguf").open("ab") as file:
        file.write(bytes(32))
    with pytest.raises(InputError, match=r"model-Q8_0\.gguf has changed since"):
        truing.repair("prune", shop.folder, export="gguf:Q8_0", **PRUNING)


def test_forget_trains_on_while_the_exported_file_still_knows(shop, monkeypatch):
    """The first trial file is made of the original, as if quantization had undone the training."""
    export, sources = Exporter.export, []

    def undoing(self, model, *arguments):
        sources.append(model)
        export(self, truing.load(shop.folder) if len(sources) == 1 else model, *arguments)

    monkeypatch.setattr(Exporter, "preflight", lambda *_, **__: None)
    monkeypatch.setattr(Exporter, "export", undoing)
    where = {"data": training_rows(), "where": "customer_id=1041"}
    report = truing.repair("forget", shop.folder, export="gguf:Q8_0", quiet=True, out="run", **where)
    assert [[*one["shortfalls"]] for one in report.artefact.details["tried"]] == [["in the exported file"], []]
    assert report.finding("recall", "shipped").verdict == "pass"


def test_what_cannot_be_exported_is_refused_before_any_weights_load(saved, loads, monkeypatch):
    def refusal(model, export):
        with pytest.raises(InputError) as raised:
            truing.repair("prune", model, export=export, **PRUNING)
        return str(raised.value)

    assert "Did you mean Q4_K_M?" in refusal(saved(), "gguf:Q4_KM")
    assert "as in gguf:Q4_K_M" in refusal(saved(), "awq")
    assert "no linear layers" in refusal(saved("gpt2"), "compressed-tensors:W4A16")
    assert "no multiple of 32" in refusal(saved(intermediate_size=48), "compressed-tensors:W4A16")
    config = shutil.copytree(saved(), Path("odd")) / "config.json"
    config.write_text(config.read_text().replace("LlamaForCausalLM", "OddForCausalLM"))
    assert "does not know the architecture OddForCausalLM" in refusal("odd", "gguf:Q8_0")
    monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=shutil.disk_usage: usage(".")._replace(free=1000))
    assert "in run, which has 1.00 kB free" in refusal(saved(), "gguf:Q8_0")
    assert (loads, Path("run").exists()) == ([], False)


def test_the_converter_never_runs_a_models_own_code(saved):
    """GLM's converter asks transformers to trust it."""
    folder = shutil.copytree(saved(), Path("model"))
    (folder / "own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    model = truing.load(folder)
    for name, more in {
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]}},
        "config.json": {"architectures": ["Glm4ForCausalLM"]},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | more))
    with pytest.raises(InputError, match="cannot be exported"):
        Exporter("gguf", model, "--export", Scope()).convert(model, Path("m.gguf"), Path("s"))
    assert not Path("ran").exists()


def test_a_sentencepiece_model_keeps_its_file_through_a_repair_and_is_refused_without_it():
    text, options = samples.PROMPTS.read_text().splitlines(), {"model_type": "bpe", "byte_fallback": True}
    Path("spm").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_prefix="spm/tokenizer", vocab_size=500, minloglevel=2, **options
    )
    pieces = sentencepiece.SentencePieceProcessor(model_file="spm/tokenizer.model")
    ids = {pieces.id_to_piece(number): number for number in range(500)}
    halves = ((piece[:at], piece[at:]) for piece in ids for at in range(1, len(piece)) if ids[piece] > 258)
    LlamaTokenizer(vocab=ids, merges=[pair for pair in halves if {*pair} <= ids.keys()]).save_pretrained("spm")
    tiny_model(vocab_size=500, bos_token_id=1, eos_token_id=2, pad_token_id=None)[0].save_pretrained("spm")
    truing.repair(
        "prune", "spm", text=["Some text to score."], prompts=["Hello?"], policy={"allow": ["Hi?"]}, **PRUNING
    )
    assert Path("run/model/tokenizer.model").read_bytes() == Path("spm/tokenizer.model").read_bytes()
    Path("spm/tokenizer.model").unlink()
    with pytest.raises(InputError, match=r"it has no tokenizer\.model"):
        truing.repair("quantize", "spm", out="other")


def test_a_file_that_llama_cpp_cannot_load_is_a_failed_export():
    model = truing.load(tiny_model("qwen2", head_dim=32, use_sliding_window=False, layer_types=None, vocab_size=1056))
    with pytest.raises(InputError, match="wrong shape"):
        Exporter("gguf", model, "--export", Scope()).convert(model, Path("m.gguf"), Path("s"))
    assert not [*Path().rglob("*.gguf")]
