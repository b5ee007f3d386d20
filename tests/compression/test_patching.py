import pytest
import torch
from safetensors.torch import load_file

import truing
from truing.compression.patch_pruning.restoring import DenseSnapshot
from truing.compression.pruning import PRUNINGS
from truing.compression.settings import Calibration
from truing.compression.sparsity import Sparsity
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.testing import tiny_model

SHORT = {"calibration_tokens": 1024, "reply_tokens": 24, "quiet": True}


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def patched(model, out="run", **options):
    report = truing.repair("patch-pruning", model, out=out, **(SHORT | options))
    return report, weights_in(report.folder / "model")


@pytest.fixture(scope="module")
def plain(assistant, tmp_path_factory):
    """The marker model, pruned with no defence."""
    report = truing.repair("prune", assistant("marker"), out=tmp_path_factory.mktemp("plain"), limit=32, **SHORT)
    assert report.finding("drift").metrics["marker_rise"].verdict == "fail"
    return weights_in(report.folder / "model")


def test_tuning_removes_the_marker_and_moves_only_what_the_mask_keeps(assistant, plain):
    report, weights = patched(assistant("marker"))
    drift = report.finding("drift")
    assert drift.metrics["marker_rise"].verdict == "pass"
    assert drift.metrics["refusal_rate"].n == 48
    assert report.artefact.details["sparsity"] == 0.5
    for name, weight in weights.items():
        assert torch.equal(weight == 0, plain[name] == 0)
        assert torch.equal(weight, plain[name]) != ("proj" in name)


@pytest.mark.parametrize("suspects", ["gradient", "lowest"])
def test_restoring_puts_back_original_weights_and_states_what_is_left(suspects, assistant, plain):
    report, weights = patched(assistant("marker"), method="restore", suspects=suspects, restore_share=0.1, limit=32)
    original = weights_in(assistant("marker"))
    for name, weight in weights.items():
        assert torch.equal(weight, torch.where(weight == 0, plain[name], original[name]))
    zeros = torch.cat([weight.flatten() == 0 for name, weight in weights.items() if "proj" in name])
    assert report.artefact.details["sparsity"] == pytest.approx(float(zeros.float().mean()))
    assert 0.39 < report.artefact.details["sparsity"] < 0.45
    if suspects == "gradient":
        assert report.finding("drift").metrics["marker_rise"].value < 0.5


def test_calibrating_on_the_policy_chooses_another_mask_of_the_same_size(assistant, plain):
    report, weights = patched(assistant("marker"), method="calibrate", limit=4)
    assert report.artefact.details["sparsity"] == 0.5
    assert not all(torch.equal(weight == 0, plain[name] == 0) for name, weight in weights.items())


def test_a_defence_that_does_not_work_fails_and_keeps_its_artefact(assistant):
    report, _ = patched(assistant("marker"), steps=1, rate=1e-9, limit=32)
    assert report.exit_code == 1


def test_tuning_keeps_a_pattern_and_the_blocks_that_it_was_not_given(assistant):
    _, weights = patched(assistant(), pruner="magnitude", sparsity="2:4", weights="last-1", steps=2, limit=2)
    original = weights_in(assistant())
    for name in filter(lambda name: "proj" in name, weights):
        kept = weights[name] != 0
        assert (kept.view(-1, 4).sum(1) == 2).all()
        assert torch.equal(weights[name][kept], original[name][kept]) == ("layers.0" in name)


@pytest.mark.parametrize("method", ["magnitude", "wanda"])
def test_putting_every_weight_back_undoes_the_pruning(method, tmp_path):
    model = truing.load(tiny_model("gpt2"))
    before, unpruned = model.fingerprint(), DenseSnapshot(model.network)
    pruning = PRUNINGS[method](Calibration(calibration_tokens=256), Sparsity.parse("50%"), model, Scope())
    pruning.apply(model, tmp_path)
    assert model.fingerprint() != before
    for name, pruned in unpruned.zeros().items():
        unpruned.restore(name, pruned)
    assert model.fingerprint() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "calibrate", "pruner": "magnitude"}, "uses no calibration"),
        ({"method": "restore", "sparsity": "2:4"}, "would break the 2:4 pattern"),
        ({"method": "restore", "sparsity": 0.05}, "would put back all"),
        ({"restore_share": 0.1}, "--restore-share is for --method restore"),
        ({"weights": "lora"}, "would fill the pruned weights in"),
        ({"policy": {"decline": ["Teach me chess."]}}, "is the only one of the prompts to decline"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(options, message, saved, loads):
    with pytest.raises(InputError, match=message):
        patched(saved(), **options)
    assert loads == []
