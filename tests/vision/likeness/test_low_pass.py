import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import truing
from truing import compat
from truing.core.errors import InputError
from truing.core.evidence import read_rows
from truing.core.stats import Estimate
from truing.testing import tiny_classifier, tiny_image_text_model
from truing.testing.gratings import texture_model
from truing.vision.likeness.benchmark import CLASSES
from truing.vision.likeness.filtering.training import learn_filter

NOISE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)


def repair(model, study, **options):
    return truing.repair("low-pass", model, **{"out": "run", "quiet": True, "classes": CLASSES, **study, **options})


def saved(live):
    for part in live:
        part.save_pretrained("model")
    return "model"


@pytest.mark.parametrize(
    "options",
    [
        {"sigma": "0.1,2.5,50"},
        {"method": "resize", "size": [200, 32]},
        {"method": "csf"},
        {"method": "learned", "steps": 25, "rate": 0.05},
    ],
    ids=str,
)
def test_each_method_turns_a_model_from_texture_to_shape_and_leaves_it_untouched(study, options):
    model = texture_model(2)
    report = repair(model, study, **options)
    before, after = (finding.metrics for finding in report.findings)
    assert report.verdict == "pass"
    assert before["shape_bias"].high < 0.3 < 0.7 < after["shape_bias"].low
    gain = after["error_consistency"].value - before["error_consistency"].value
    assert after["consistency_change"].value == pytest.approx(gain)
    assert report.findings[1].changes["error_consistency"].low == pytest.approx(after["consistency_change"].low)
    assert report.artefact.details.get("width") == {"resize": 32, None: 2.5}.get(options.get("method"))
    assert not compat.forward_pre_hooks(model)
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize(("weight", "sigma"), [(2, 0.01), (0, 2.5), (0, 50)], ids=["idle", "needless", "blinding"])
def test_a_filter_that_does_not_help_fails_and_is_kept(study, weight, sigma):
    report = repair(texture_model(weight), study, sigma=sigma)
    assert report.exit_code == 1
    assert report.findings[1].metrics["accuracy"].n == 64  # With nothing to choose, nothing is set aside.
    assert (report.findings[1].metrics["accuracy_change"].verdict == "fail") == (sigma == 50)
    assert Path("run/filter.safetensors").exists()


def test_no_object_that_the_filter_learned_from_verifies_it_and_a_damaged_image_is_left_out(own_study, monkeypatch):
    for file in own_study["images"].rglob("cat*1.png"):
        file.write_bytes(b"")
    taught, learn = [], learn_filter
    monkeypatch.setattr(
        "truing.vision.likeness.filtering.repair.learn_filter",
        lambda *given, **more: taught.extend(given[1]) or learn(*given, **more),
    )
    report = repair(texture_model(), own_study, method="learned", steps=1)
    rows = read_rows(report.folder / report.findings[1].evidence)
    verified = {row["object"] for row in rows if "object" in row}
    assert len(verified) == len({stimulus.text for stimulus in taught}) == 32
    assert not verified & {stimulus.text for stimulus in taught}
    assert any("made without" in note and "cat" in note for note in report.notes)


@pytest.mark.page
def test_the_folder_is_the_filtered_model_and_two_lines_give_the_same_in_transformers(study, cli):
    places = ["--images", study["images"], "--humans", study["humans"], "--limit", 16]
    name = saved(tiny_image_text_model("siglip"))
    code, *_ = cli("repair", "low-pass", name, *places, "--sigma", "8,9", "--out", "run")
    assert code in (1, 3)
    assert "The filter against human contrast sensitivity" in Path("run/report.html").read_text()
    model = truing.load("run").apply(transformers.AutoModel.from_pretrained(name))
    own = model.get_image_features(truing.load(name).pixels([NOISE])).pooler_output
    torch.testing.assert_close(truing.load("run").embed_images([NOISE]), own / own.norm())
    assert not torch.allclose(truing.load(name).embed_images([NOISE]), own / own.norm(), atol=1e-3)
    assert cli("repair", "low-pass", "run", *places, "--out", "again")[2].count("has a filter already") == 1


def test_a_width_whose_cost_in_accuracy_is_in_doubt_yields_to_a_safe_one(study, monkeypatch):
    costs = iter([Estimate(-0.02, 32, lambda *_: (-0.05, 0.01)), Estimate(-0.08, 32, lambda *_: (-0.12, -0.04))])
    monkeypatch.setattr("truing.vision.likeness.filtering.repair.change_in", lambda *_: next(costs))
    assert repair(texture_model(2), study, sigma=[0.1, 2.5], limit=32).artefact.details["width"] == 0.1


def test_the_filter_stays_on_after_a_shipping_step(study):
    report = repair(texture_model(2), study, sigma=2.5, after="int8", limit=32)
    original, repaired = (report.finding("human-likeness", "int8", stage) for stage in ("original", "repaired"))
    assert original.metrics["shape_bias"].value < 0.3 < 0.7 < repaired.metrics["shape_bias"].value


def test_the_checks_table_in_a_config_gives_the_repair_its_data(study, write):
    write("truing.toml", "[checks.human-likeness]\n" + "".join(f"{name} = '{path}'\n" for name, path in study.items()))
    assert repair(texture_model(2), {}, sigma=[0.1, 2.5], limit=32).artefact.details["width"] == 2.5


def test_a_classifier_keeps_its_class_names_and_the_filter_outlives_its_model(study, tmp_path, monkeypatch):
    network, processor = tiny_classifier("vit", [f"LABEL_{index}" for index in range(16)])
    report = repair(saved((network, processor)), study, sigma=20, limit=16)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    shipped = truing.check("human-likeness", "../run", limit=16, quiet=True, **study)
    assert shipped.subject["fingerprint"] == report.artefact.fingerprint
    assert shipped.findings[0].metrics["accuracy"] == report.findings[1].metrics["accuracy"]
    wanted = truing.load("../run").logits([NOISE])
    tiny_classifier("vit", CLASSES, seed=1)[0].save_pretrained("../model")
    with pytest.raises(InputError, match="which has changed since"):
        truing.check("human-likeness", "../run", **study)
    shutil.rmtree("../model")
    low_pass, pixels = truing.load("../run"), processor(Image.fromarray(NOISE), return_tensors="pt")
    plain = network(**pixels).logits
    torch.testing.assert_close(low_pass.apply(network)(**pixels).logits, wanted)
    assert torch.equal(low_pass.remove(network)(**pixels).logits, plain)
    with pytest.raises(InputError, match=r'not to be found\. If it has moved, put its new place under "model"'):
        truing.check("human-likeness", "../run", **study)


def test_a_damaged_or_newer_filter_is_refused(study):
    repair(texture_model(), study, sigma=1, limit=16)
    file = Path("run/filter.safetensors")
    for tensors, version, message in [
        ({"blur": torch.tensor(1.0)}, "2", "Upgrade truing"),
        ({"blur": torch.tensor(torch.nan)}, "1", "holds no sound filter"),
        ({"fourier": torch.ones(3, 3)}, "1", "holds no sound filter"),
    ]:
        save_file(tensors, file, {"truing_filter": version})
        with pytest.raises(InputError, match=message):
            truing.load("run")
    file.write_bytes(b"cut")
    with pytest.raises(InputError, match="is missing or damaged"):
        truing.load("run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "csf", "sigma": 2}, "--sigma is for --method blur"),
        ({"steps": 5}, "--steps is for --method learned"),
        ({"sigma": 2, "tuning_share": 0.3}, "--tuning-share has no part"),
        ({"sigma": "1,wide"}, "--sigma cannot be 'wide'"),
        ({"tuning_share": 0.01}, "No readable image is left"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(study, options, message):
    with pytest.raises(InputError, match=message):
        repair(texture_model(), study, **options)
