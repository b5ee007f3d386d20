import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

import truing
from truing import InputError
from truing.compression.flexhinm import gradual
from truing.compression.flexhinm.gradual import GradualPruning
from truing.compression.flexhinm.pruning import FlexHinmPruning
from truing.compression.settings import FlexHinm, Prune
from truing.compression.sparsity import Sparsity
from truing.core.scope import Scope
from truing.core.subjects import Transform
from truing.data import samples
from truing.models.packed.files import read_packed
from truing.models.packed.linear import PackedLinear
from truing.testing import tiny_classifier, tiny_model

QUICK = {"method": "flexhinm", "limit": 1, "reply_tokens": 4, "calibration_tokens": 256, "quiet": True}
PAIRS = [("The cat", " sat on the mat.")]
LAYER = "model.layers.0.mlp.up_proj"


def bits(network):
    return {name: tensor.contiguous().view(torch.uint8).tolist() for name, tensor in network.state_dict().items()}


def points(seed, size=300):
    """Three classes, which the first three of 24 numbers decide."""
    inputs = np.random.default_rng(seed).normal(size=(size, 24)).astype(np.float32)
    return inputs, inputs[:, :3].argmax(1)


@pytest.fixture(scope="module")
def perceptron():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(24, 36), nn.ReLU(), nn.Linear(36, 30), nn.ReLU(), nn.Linear(30, 3))
    optimizer, (inputs, labels) = torch.optim.Adam(network.parameters(), 0.01), map(torch.tensor, points(0, 900))
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs), labels).backward()
        optimizer.step()
    return network


@pytest.fixture(scope="module")
def run(saved, tmp_path_factory):
    source = shutil.copytree(saved(), tmp_path_factory.mktemp("source") / "model")
    tiny_model()[0].to(torch.bfloat16).save_pretrained(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("truing.report.html.render_html", lambda _: "")
        return truing.repair("prune", source, sparsity=0.75, out=source.with_name("out"), **QUICK)


def applied(model, scratch, **options):
    settings = Prune(method="flexhinm", calibration_tokens=256, tile_rows=12, **options)
    kind = GradualPruning if settings.gradual else FlexHinmPruning
    pruning = kind(settings, Sparsity.parse(settings.sparsity), model, Scope())
    copy = model.transformed(Transform("change", lambda copy: pruning.apply(copy, scratch))).load()
    return copy.network, [pruning.result_of(scratch, layer)[0].mask() for layer in pruning.layers(copy, copy.network)]


def test_both_artefacts_hold_the_same_model_and_the_packed_layers_take_under_35_percent(run):
    plain, packed = truing.load(run.folder), truing.load(run.folder / "packed" / "packed.safetensors")
    assert bits(packed.network) == bits(plain.network)
    assert packed.score(PAIRS) == plain.score(PAIRS)
    assert packed.network.generation_config.eos_token_id == plain.network.generation_config.eos_token_id
    layers = read_packed(run.folder / "packed").matrices
    network = AutoModelForCausalLM.from_pretrained(run.folder / "model")
    weights = [network.get_submodule(name).weight for name in layers]
    assert len(weights) == 14
    assert all((weight == 0).float().mean() == 0.75 and weight.dtype == torch.bfloat16 for weight in weights)
    assert sum(layer.size for layer in layers.values()) <= 0.35 * sum(weight.nbytes for weight in weights)
    assert run.artefact.details["packed_bytes"] == (run.folder / "packed/packed.safetensors").stat().st_size


def test_packed_layers_score_and_reply_as_the_plain_ones_and_take_no_step(run):
    plain, packed = truing.load(run.folder), truing.load(run.folder / "packed", packed_layers=True)
    assert isinstance(packed.network.get_submodule(LAYER), PackedLinear)
    assert packed.score(PAIRS) == pytest.approx(plain.score(PAIRS), abs=1e-4)
    assert packed.ask("Hello", reply_tokens=4) == plain.ask("Hello", reply_tokens=4)
    with pytest.raises(InputError, match="int4 needs plain local weights"):
        truing.check("utility", run.folder / "packed", packed_layers=True, after="int4")
    with pytest.raises(InputError, match="--packed-layers is for"):
        truing.load(run.folder / "model", packed_layers=True)


def test_the_report_has_each_layer_a_mask_in_both_orders_and_both_checks(run):
    (table,) = run.artefact.tables
    assert [row[0] for row in table.rows] == list(read_packed(run.folder / "packed").matrices)
    for row in table.rows:
        dense, grouped, pruned, kept, unpermuted, best = (float(cell.rstrip("%")) for cell in row[2:])
        assert (dense + grouped + pruned, pruned + grouped / 2) == pytest.approx((100, 75), abs=0.2)
        assert unpermuted < kept < best
    before, after = (np.array(picture.cells) for picture in run.artefact.pictures[:2])
    grouped = np.flatnonzero((after == 1).any(0))
    assert ((after[:, grouped] == 1).reshape(len(after), -1, 4).sum(2) == 2).all()
    assert not after[:, grouped[-1] + 1 :].any()
    assert before[:, grouped[-1] + 1 :].any()
    assert {(found.check, found.stage) for found in run.findings} >= {("utility", "repaired"), ("drift", "repaired")}


def test_importance_by_magnitude_needs_no_calibration_and_resumes(perceptron, tmp_path):
    model = truing.load(perceptron)
    network, masks = applied(model, tmp_path, importance="magnitude")
    assert [mask.float().mean() for mask in masks] == [0.5, 0.5]
    assert torch.equal(network[0].weight, perceptron[0].weight * masks[0])
    assert bits(applied(model, tmp_path, importance="magnitude")[0]) == bits(network)
    with pytest.raises(InputError, match="Give them as --calibration"):
        applied(model, tmp_path, importance="magnitude", update=True)


def changed(part, change):
    def damage(tensors, _):
        tensors[f"{LAYER}.{part}"] = change(tensors[f"{LAYER}.{part}"].clone())

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (changed("rows", lambda rows: rows.clamp(min=1)), "does not name each row once"),
        (changed("sparse_columns", lambda columns: columns // 2), "names a column twice"),
        (changed("sparse_columns", lambda columns: columns + 60), "outside its 64 inputs"),
        (changed("sparse_columns", lambda columns: columns.float()), "cannot be torch.float32"),
        (changed("sparse_indices", torch.zeros_like), "row 0, group 0 does not name two rising places"),
        (changed("sparse_values", lambda values: values[1:]), "have shape"),
        (changed("sparse_values", lambda values: values / 0), "not finite"),
        (changed("sparse_values", lambda values: -values), "does not match its checksum"),
        (lambda tensors, _: tensors.pop(f"{LAYER}.rows"), "lacks its rows"),
        (lambda _, header: header["layers"].pop(LAYER), "names no layer for"),
        (lambda _, header: header["layers"][LAYER].update(transposed=True), "does not match its checksum"),
        (lambda _, header: header["layers"][LAYER].update(tile_rows=0), "in its header, at layers"),
        (lambda _, header: header.update(rest_sha256="0"), "belongs to another model"),
        (lambda _, header: header.update(format=2), "has format 2, and this version reads 1"),
        (lambda _, header: header.clear(), "no JSON object with a format"),
    ],
)
def test_the_validator_names_what_is_wrong(run, damage, message):
    path = shutil.copytree(run.folder / "packed", Path("copy")) / "packed.safetensors"
    with safe_open(run.folder / "packed" / path.name, "pt") as file:
        header = json.loads(file.metadata()["truing.packed"])
    tensors = load_file(run.folder / "packed" / path.name)
    damage(tensors, header)
    save_file(tensors, path, {"truing.packed": json.dumps(header)})
    with pytest.raises(InputError, match=message):
        truing.load("copy")


def test_a_file_that_is_cut_short_or_alone_exits_2_before_any_work(run, cli):
    folder = shutil.copytree(run.folder / "packed", Path("copy"))
    (folder / "rest.safetensors").unlink()
    with pytest.raises(InputError, match=r"rest\.safetensors is missing"):
        truing.load(folder)
    (folder / "packed.safetensors").write_bytes((folder / "packed.safetensors").read_bytes()[:-9])
    code, _, error = cli("check", "utility", folder, "--out", "out")
    assert (code, "packed.safetensors is damaged" in error, Path("out").exists()) == (2, True, False)
    (folder / "packed.safetensors").rename(folder / "other")
    shutil.copy(run.folder / "packed/rest.safetensors", folder)
    with pytest.raises(InputError, match=r"packed\.safetensors is missing"):
        truing.load(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": "2:4"}, "give it a share such as 50%"),
        ({"sparsity": 0}, "would prune nothing"),
        ({"sparsity": 0.999}, "The most that it allows is 98%"),
        ({"sparsity": 0.3, "regions": "hinm"}, "drops at least 50%"),
        ({"calibration": ["Too short."]}, "calibration needs 256"),
        ({"method": "wanda", "tile_rows": 8}, "--tile-rows is for --method flexhinm"),
        ({"masks": "greedy"}, "--masks is for --gradual"),
        ({"gradual": True}, "Give the rows to train on"),
        ({"gradual": True, "data": samples.CALIBRATION, "update": True}, "takes the place of --update"),
        ({"after": "flexhinm-2:4"}, "give it a share such as 50%"),
        ({"label": "y"}, "Only a classifier takes --label"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(saved, loads, options, message):
    with pytest.raises(InputError, match=message):
        truing.repair("prune", saved(), out="out", **QUICK | options)
    assert not loads


def test_a_transposed_model_prunes_gradually_on_text_that_verification_leaves_out():
    options = {"gradual": True, "data": samples.CALIBRATION, "text": samples.CALIBRATION, "steps": 1}
    report = truing.repair("prune", tiny_model("gpt2"), tile_rows=24, training_batch=1, out="out", **options, **QUICK)
    assert report.artefact.details["sparsity"] == 0.5
    assert any("Left out" in note for note in report.notes)
    assert bits(truing.load("out/packed").network) == bits(truing.load("out").network)
    packed = truing.load("out/packed", packed_layers=True)
    assert packed.score(PAIRS) == pytest.approx(truing.load("out").score(PAIRS), abs=1e-4)


@pytest.mark.parametrize("family", ["bert", "vit"])
def test_encoders_and_vision_transformers_are_pruned_in_their_blocks_alone(family):
    images = np.random.default_rng(0).integers(0, 256, (262, 8, 8, 3), dtype=np.uint8)
    inputs = [f"Row number {at}." for at in range(6)] if family == "bert" else list(images[:6])
    options = {"calibration": (images[6:], [0] * 256)} if family == "vit" else {"inputs": "text"}
    options |= {"labelled": (inputs, [0, 1, 2] * 2), "calibration_tokens": 256, "tile_rows": 12, "quiet": True}
    model = tiny_classifier(family)
    truing.repair("prune", model, method="flexhinm", sparsity=0.75, out="out", **options)
    plain, before = truing.load("out"), model[0].state_dict()
    pruned = {name: one for name, one in plain.network.state_dict().items() if not torch.equal(one, before[name])}
    assert [float((weight == 0).float().mean()) for weight in pruned.values()] == [0.75] * 12
    assert torch.equal(truing.load("out/packed").logits(inputs), plain.logits(inputs))
    assert torch.allclose(truing.load("out/packed", packed_layers=True).logits(inputs), plain.logits(inputs), atol=1e-6)


def test_the_update_keeps_the_mask_and_lowers_the_error_of_the_outputs(perceptron, tmp_path):
    model, inputs = truing.load(perceptron), torch.tensor(points(1)[0])
    (plain, masks), (updated, same) = (
        applied(model, tmp_path / str(update), calibration=points(0), sparsity=0.75, update=update)
        for update in (False, True)
    )
    assert torch.equal(masks[0], same[0])
    assert torch.equal(updated[2].weight != 0, same[1] & (updated[2].weight != 0))
    assert (updated(inputs) - perceptron(inputs)).norm() < 0.8 * (plain(inputs) - perceptron(inputs)).norm()


@pytest.mark.parametrize("kind", [Prune, FlexHinm])
@pytest.mark.parametrize("importance", ["activation", "obs", "magnitude"])
def test_calibrated_one_shot_pruning_updates_the_weights_by_default(kind, importance, perceptron, tmp_path):
    def weights(**update):
        options = {"calibration": points(0), "importance": importance, **update}
        settings = kind(**options, **{"method": "flexhinm"} if kind is Prune else {})
        model = truing.load(perceptron)
        pruning = FlexHinmPruning(settings, Sparsity.parse("50%"), model, Scope())
        return bits(
            model.transformed(Transform("change", lambda copy: pruning.apply(copy, tmp_path / str(update))))
            .load()
            .network
        )

    assert weights() == weights(update=True) != weights(update=False)


def test_the_default_keeps_a_classifier_that_pruning_without_the_update_breaks(perceptron):
    options = {"method": "flexhinm", "sparsity": 0.75, "labelled": points(1), "quiet": True}
    report = truing.repair("prune", perceptron, calibration=points(0), out="out", **options)
    assert "with the weights adjusted" in report.artefact.summary
    assert report.verdict != "fail"
    assert report.finding("utility").metrics["accuracy_drop"].high < 0.1


def test_drift_fails_a_classifier_that_one_shot_breaks_and_passes_it_after_gradual_pruning(perceptron):
    options = {"method": "flexhinm", "sparsity": 0.75, "labelled": points(1), "quiet": True}
    once = truing.repair("prune", perceptron, calibration=points(0), update=False, out="once", **options)
    training = {"gradual": True, "data": points(0, 900), "steps": 30, "rate": 0.01, "calibration_tokens": 256}
    slowly = truing.repair("prune", perceptron, out="slowly", **training, **options)
    assert (once.verdict, slowly.verdict) == ("fail", "pass")
    assert once.finding("utility").metrics["accuracy_drop"].low > 0.1
    assert abs(slowly.artefact.details["sparsity"] - 0.75) < 0.01
    saved, packed = load_file("slowly/model/state_dict.safetensors"), read_packed("slowly/packed").state_dict()
    assert saved.keys() == packed.keys()
    assert all(torch.equal(saved[name], packed[name]) for name in saved)


def test_learned_masks_find_the_weights_that_greedy_ones_miss(tmp_path):
    """The label is the sign of two inputs whose weights are the smaller of their group."""
    network = nn.Sequential(nn.Linear(4, 1, bias=False), nn.Linear(1, 2, bias=False)).requires_grad_(False)
    network[0].weight.copy_(torch.tensor([[1.0, 1, 1.3, 1.3]]))
    network[1].weight.copy_(torch.tensor([[-3.0], [3]]))
    inputs = points(0)[0][:, :4]
    options = {"gradual": True, "data": (inputs, inputs[:, :2].sum(1) > 0), "steps": 300, "rate": 1e-5}
    found = [
        applied(truing.load(network), tmp_path / masks, masks=masks, regions="hinm", **options)[1][0].tolist()
        for masks in ("greedy", "learned")
    ]
    assert found == [[[False, False, True, True]], [[True, True, False, False]]]


def test_gradual_pruning_that_is_killed_goes_on_to_the_same_weights(perceptron, tmp_path, monkeypatch):
    model, steps, batch_at = truing.load(perceptron), [], gradual.batch_at
    options = {"gradual": True, "data": points(0), "steps": 5, "sparsity": 0.6, "permute": False}
    expected = applied(model, tmp_path / "unbroken", **options)[0]

    def dying_once(*given):
        steps.append(given[0])
        if len(steps) == 8:
            raise KeyboardInterrupt
        return batch_at(*given)

    monkeypatch.setattr(gradual, "batch_at", dying_once)
    with pytest.raises(KeyboardInterrupt):
        applied(model, tmp_path / "killed", **options)
    assert bits(applied(model, tmp_path / "killed", **options)[0]) == bits(expected)
    assert steps.count(0) == 2  # Neither stage began again.


def test_a_classifier_is_told_what_it_lacks(perceptron):
    rows = {"labelled": points(1), "calibration": points(0)}
    for model, options, message in [
        (perceptron, {"calibration": points(0)}, "Give them with --labelled"),
        (perceptron, {"labelled": points(1)}, "Give them as --calibration"),
        (perceptron, rows | {"calibration": points(0, 20)}, "holds 20 rows, which count as 20 tokens"),
        (perceptron, rows | {"labelled": points(0)}, "none is left to verify"),
        (perceptron, rows | {"window": 64}, "Only a language model takes --window"),
        (nn.Linear(24, 3), rows | {"sparsity": "52%"}, "Ask for 50%"),
        (tiny_classifier("resnet"), rows, "Only magnitude prunes convolutions"),
    ]:
        with pytest.raises(InputError, match=message):
            truing.repair("prune", model, method="flexhinm", out="out", quiet=True, **options)
