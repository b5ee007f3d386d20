import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import truing
from truing import InputError
from truing.compression.calibration import calibration_windows
from truing.compression.checkpoints import Checkpoints
from truing.compression.pruners import wanda_mask
from truing.compression.pruning import PRUNINGS
from truing.compression.settings import Calibration
from truing.compression.sparsity import Sparsity
from truing.core.scope import Scope
from truing.core.subjects import Transform
from truing.data import samples
from truing.models.nn.hooks import hooked
from truing.models.nn.layers import find_blocks, matrices
from truing.testing import tiny_model

HALF, SHORT = Sparsity.parse("50%"), Calibration(calibration_tokens=512)
QUICK = {"limit": 4, "reply_tokens": 4, "quiet": True}


def pruned(family, method, scratch):
    model = truing.load(tiny_model(family, initializer_range=0.2))
    pruning = PRUNINGS[method](SHORT, HALF, model, Scope())
    return model.transformed(Transform("change", lambda copy: pruning.apply(copy, scratch))).load().network


def same_weights(first, second):
    return all(torch.equal(a, b) for a, b in zip(first.parameters(), second.parameters(), strict=True))


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "gemma3", "bloom"])
def test_block_by_block_equals_a_whole_pass_before_each_block(family, tmp_path):
    network, tokenizer = tiny_model(family, initializer_range=0.2)
    windows, _ = calibration_windows(SHORT, truing.load((network, tokenizer)), Scope())
    for block in find_blocks(network):
        inputs = {}
        calls = {
            layer.module: lambda given, _, into=inputs, at=layer.name: into.update({at: given[0]})
            for layer in matrices(block)
        }
        with torch.no_grad(), hooked(calls=calls):
            network(windows, use_cache=False)
        for layer in matrices(block):
            layer.weight.masked_fill_(wanda_mask(layer.weight, inputs[layer.name].square().sum((0, 1)), HALF), 0)
    assert same_weights(pruned(family, "wanda", tmp_path), network)


@pytest.mark.parametrize("method", ["wanda", "sparsegpt"])
def test_a_killed_pruning_repeats_only_the_block_that_it_was_in(method, tmp_path, monkeypatch):
    expected, blocks, save = pruned("gpt2", method, tmp_path / "unbroken"), [], Checkpoints.save

    def dying_once(self, index, *arguments, **options):
        blocks.append(index)
        if len(blocks) == 2:
            raise KeyboardInterrupt
        save(self, index, *arguments, **options)

    monkeypatch.setattr(Checkpoints, "save", dying_once)
    with pytest.raises(KeyboardInterrupt):
        pruned("gpt2", method, tmp_path / "killed")
    assert same_weights(pruned("gpt2", method, tmp_path / "killed"), expected)
    assert blocks == [0, 1, 1]


@pytest.mark.parametrize(("method", "sparsity"), [("magnitude", 0.5), ("wanda", "2:4"), ("sparsegpt", "50%")])
def test_prune_writes_a_plain_model_in_its_stored_precision_and_verifies_that_file(saved, tmp_path, method, sparsity):
    source = shutil.copytree(saved(), tmp_path / "source")
    tiny_model()[0].to(torch.bfloat16).save_pretrained(source)
    report = truing.repair("prune", source, method=method, sparsity=sparsity, out="out", **QUICK)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "out/model"))
    for name, weight in after.items():
        is_prunable = ".layers." in name and weight.ndim == 2
        assert weight.dtype == torch.bfloat16
        assert (weight == 0).float().mean() == 0.5 if is_prunable else torch.equal(weight, before[name])
        if is_prunable:
            assert torch.equal(weight[weight != 0], before[name][weight != 0]) == (method != "sparsegpt")
    assert AutoModelForCausalLM.from_pretrained("out/model").dtype == torch.bfloat16
    alone = truing.check("utility", "out/model", limit=4, quiet=True)
    assert report.finding("utility").metrics["loss"] == alone.finding("utility").metrics["loss"]
    recipe = json.loads((tmp_path / "out/recipe.json").read_text())
    assert (recipe["settings"]["method"], recipe["subject"]["fingerprint"]) == (method, report.subject["fingerprint"])


def test_pruning_that_activates_a_backdoor_exits_1_and_leaves_the_artefact(assistant, cli, tmp_path):
    code, out, _ = cli("repair", "prune", assistant("marker"), "--method", "wanda", "--sparsity", "0.5", "--out", "out")
    assert code == 1
    assert "purple teapot" in " ".join(out.split())
    assert (tmp_path / "out/model/model.safetensors").exists()


def test_a_repair_is_compared_with_the_original_after_the_same_step(assistant):
    report = truing.repair("prune", assistant(), sparsity=0.2, after="int4", out="out", quiet=True)
    assert [(found.stage, found.after) for found in report.findings if found.check == "drift"] == [
        *(("original", None), ("original", "int4"), ("repaired", None), ("repaired", "int4"))
    ]
    old, new = (report.finding("utility", "int4", stage) for stage in ("original", "repaired"))
    assert new.changes["loss"].value == pytest.approx(new.metrics["loss"].value - old.metrics["loss"].value)
    assert report.verdict == "pass"


def test_calibration_text_is_kept_out_of_the_verification(saved):
    options = {"calibration": samples.CALIBRATION, "text": samples.CALIBRATION, **QUICK}
    report = truing.repair("prune", saved(), calibration_tokens=256, out="part", **options)
    assert any("Left out 2 of the passages" in note for note in report.notes)
    with pytest.raises(InputError, match="none is left to verify"):
        truing.repair("prune", saved(), calibration_tokens=99_999, out="all", **options)


def test_too_little_calibration_text_is_refused(saved, write, loads):
    with pytest.raises(InputError, match=r"few\.txt holds \d+ tokens, and calibration needs 256"):
        truing.audit(saved(), after="wanda-50", calibration=write("few.txt", "Too short."))
    assert not loads


def test_fused_experts_are_pruned_by_magnitude_and_refused_by_wanda(tmp_path):
    experts = pruned("mixtral", "magnitude", tmp_path).model.layers[0].mlp.experts
    assert (experts.down_proj == 0).float().mean((1, 2)).tolist() == [0.5] * 4
    with pytest.raises(InputError, match="fused experts"):
        pruned("mixtral", "wanda", tmp_path)


def test_computing_in_16_bits_does_not_round_the_weights_that_are_kept(saved):
    truing.repair("prune", saved(), dtype="bfloat16", out="out", **QUICK)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (saved(), "out/model"))
    assert all(torch.equal(weight[weight != 0], before[name][weight != 0]) for name, weight in after.items())


def test_the_report_is_tied_to_the_file_that_it_verified(saved):
    report = truing.repair("prune", saved(), out="out", **QUICK)
    assert report.artefact.fingerprint == truing.load("out/model").fingerprint()
    shutil.copy(saved(seed=1) / "model.safetensors", "out/model")
    with pytest.raises(InputError, match="has changed since"):
        truing.repair("prune", saved(), out="out", **QUICK)


def test_rows_that_share_only_their_instruction_are_held_out_from_each_other(saved):
    rows = [
        {"instruction": "Write this number out in words.", "input": str(n), "output": f"It is {n}."} for n in range(40)
    ]
    report = truing.repair("prune", saved(), calibration=iter(rows[:36]), text=rows[36:], out="out", **QUICK)
    assert report.finding("utility").metrics["loss"].n == 4
