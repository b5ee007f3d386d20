import copy
import json
from functools import cache
from itertools import count, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, load_model
from sklearn.datasets import load_digits
from torch import nn
from transformers import AutoModelForSequenceClassification

import truing
from truing import InputError
from truing.testing import tiny_classifier

PIXELS, DIGITS = load_digits(return_X_y=True)
ORDER = np.random.default_rng(0).permutation(len(DIGITS))[:900]
NOISE = np.random.default_rng(1).normal(size=(900, 64))
IS_TRAINING = np.arange(900) < 500
RUNS = count()


def rows(chosen, noise=0.0, classes=10):
    columns = {"x": (PIXELS[ORDER] / 16 + noise * NOISE).astype(np.float32), "label": DIGITS[ORDER] % classes}
    return {name: cells[chosen] for name, cells in (columns | {"digit": DIGITS[ORDER], "fifth": ORDER % 5}).items()}


def untrained(classes=10):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, classes))


@cache
def perceptron(without=None, **shape):
    """One that has memorised its rows. `without` is a column and the value that it never saw."""
    data = rows(IS_TRAINING & (rows(slice(None))[without[0]] != without[1]) if without else IS_TRAINING, **shape)
    network = untrained(shape.get("classes", 10))
    optimizer = torch.optim.Adam(network.parameters(), 2e-2)
    for _ in range(80):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(torch.tensor(data["x"])), torch.tensor(data["label"])).backward()
        optimizer.step()
    return network


def removing(where, **shape):
    return {"data": rows(IS_TRAINING, **shape), "holdout": rows(~IS_TRAINING, **shape), "where": where}


def recall(model, **options):
    return truing.check("recall", model, out=f"run{next(RUNS)}", quiet=True, **options).finding("recall")


def forget(model, **options):
    return truing.repair("forget", model, out=f"run{next(RUNS)}", quiet=True, **options)


def values(finding):
    return {name: metric.value for name, metric in finding.metrics.items()}


def test_a_model_that_knows_the_class_fails_and_a_retrained_one_passes():
    options = removing("label=3") | {"reference": perceptron(("label", 3))}
    knowing, retrained = recall(perceptron(), **options), recall(options["reference"], **options)
    assert (knowing.verdict, retrained.verdict) == ("fail", "pass")
    assert values(knowing)["average_gap"] == pytest.approx(0.5, abs=0.05)
    assert values(retrained)["average_gap"] == 0
    test = rows(~IS_TRAINING & (DIGITS[ORDER] != 3))
    right = perceptron()(torch.tensor(test["x"])).argmax(1).numpy() == test["label"]
    assert values(knowing)["test_accuracy"] == pytest.approx(right.mean())


def test_a_masked_class_is_named_a_lost_neighbour_fails_and_a_broken_model_does_not_pass():
    masked, hasty = copy.deepcopy(perceptron()), copy.deepcopy(perceptron())
    with torch.no_grad():
        masked[2].bias[3] -= 100
        hasty[2].bias[[3, 8]] = -torch.inf
    assert "brings it back" in " ".join(recall(masked, **removing("label=3")).notes)
    shipped = truing.check("recall", hasty, original=perceptron(), quiet=True, **removing("label=3"))
    assert "100% of the retain rows of class 8" in shipped.finding("recall", "shipped").summary
    with torch.no_grad():
        masked[2].weight.zero_()
    assert "guessing" in recall(masked, **removing("label=3")).summary
    with torch.no_grad():
        masked[2].weight.fill_(torch.nan)
    assert recall(masked, **removing("label=3")).verdict == "inconclusive"


def test_single_rows_pass_only_if_they_look_unseen():
    options = removing("fifth=0", noise=0.5) | {"holdout": rows(~IS_TRAINING & (ORDER % 5 > 0), noise=0.5)}
    assert recall(perceptron(noise=0.5), **options).metrics["confidence_auc"].verdict == "fail"
    assert recall(perceptron(("fifth", 0), noise=0.5), **options).verdict == "pass"
    assert recall(perceptron(noise=0.5), **options | {"holdout": None}).verdict == "inconclusive"
    options["reference"] = perceptron(("fifth", 0), noise=0.5)
    repaired = forget(perceptron(noise=0.5), method="ugradsl", **options)
    before, after = (values(repaired.finding("recall", stage=stage)) for stage in ("original", "repaired"))
    assert after["average_gap"] < before["average_gap"] / 2
    assert repaired.finding("recall").metrics["test_accuracy"].n == len(options["holdout"]["x"]) // 2
    too_far = forget(perceptron(noise=0.5), method="ugradsl", forget_target=0.1, retain_target=0.5, **options)
    assert "gone too far" in " ".join(too_far.finding("recall").advice)


def test_auto_removes_a_class_from_a_copy_and_the_file_loads_into_the_module():
    module = nn.Sequential(nn.BatchNorm1d(64, affine=False), nn.Dropout(), copy.deepcopy(perceptron()))
    before = copy.deepcopy(module.state_dict())
    report = forget(module, after="int4", **removing("label=3"))
    assert [finding.verdict for finding in report.findings] == ["fail", "fail", "pass", "pass"]
    assert module.training
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    load_model(module, report.folder / "model" / "state_dict.safetensors")
    assert torch.equal(module[0].running_mean, before["0.running_mean"])
    assert (module.eval()(torch.tensor(rows(IS_TRAINING)["x"])).argmax(1) != 3).all()


def test_a_group_goes_and_its_class_stays():
    options = removing("digit=3", classes=5) | {"removal": "group"}
    report = forget(perceptron(classes=5), method="ugradsl-plus", smoothing="adaptive", **options)
    before, after = (values(report.finding("recall", stage=stage)) for stage in ("original", "repaired"))
    assert after["unseen_accuracy"] < 0.4 < 0.8 < before["unseen_accuracy"]
    assert after["class_accuracy_drop"] < 0.25
    assert report.artefact.details["rounds"][0]["steps"] >= after["retain_accuracy"] * 450 // 32
    assert -0.2 < report.artefact.details["mean_smoothing"] < 0
    assert "no guarantee" in report.artefact.summary


def test_ugradsl_without_smoothing_is_half_of_graddiff_and_salun_moves_its_share_alone():
    def weights(**method):
        options = removing("label=3") | {"steps": 2, "max_gradient_norm": 1e9, "limit": 5}
        stored = load_file(forget(perceptron(), **options, **method).folder / "model" / "state_dict.safetensors")
        return torch.cat([(stored[name] - old).flatten() for name, old in perceptron().state_dict().items()])

    halved = weights(method="ugradsl", smoothing=0, retain_share=0.5, rate=0.2)
    assert halved.abs().max() > 1e-4
    assert torch.allclose(halved, weights(method="graddiff", rate=0.1), atol=1e-6)
    assert 0.15 < (weights(method="salun", saliency=0.2, rate=0.1) != 0).float().mean() <= 0.2
    assert all(weight.requires_grad for weight in perceptron().parameters())


def test_a_bfloat16_module_is_trained_and_saved_in_its_own_precision():
    report = forget(copy.deepcopy(perceptron()).bfloat16(), method="ugradsl", limit=20, **removing("label=3"))
    assert values(report.finding("recall"))["unlearning_accuracy"] > 0.8
    stored = load_file(report.folder / "model" / "state_dict.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {torch.bfloat16}


def test_retraining_starts_from_the_base():
    report = forget(perceptron(), method="retrain", base=untrained(), **removing("label=3"))
    assert values(report.finding("recall"))["unlearning_accuracy"] == 1
    assert values(report.finding("recall"))["retain_accuracy"] > 0.95


@pytest.mark.page
def test_a_text_classifier_forgets_from_the_command_line(cli):
    network, tokenizer = tiny_classifier("llama", num_hidden_layers=1)
    pairs = product(
        ("It is", "That was", "All are", "We like", "I see", "So"), ("very", "not so"), ("red", "green", "blue")
    )
    frame = pd.DataFrame([(" ".join(words), words[-1]) for words in pairs], columns=["Remark", "Colour"])
    batch = tokenizer(list(frame.Remark), padding=True, return_tensors="pt")
    labels, optimizer = torch.arange(len(frame)) % 3, torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(25):
        optimizer.zero_grad()
        network(**batch, labels=labels).loss.backward()
        optimizer.step()
    for part in (network, tokenizer):
        part.save_pretrained("model")
    frame.to_csv("train.csv", index=False, sep=";")
    columns = ["--inputs", "remark", "--label", "colour"]
    code, *_ = cli(
        "repair", "forget", "model", "--data", "train.csv", "--where", "colour=blue", *columns, "--out", "out"
    )
    assert code == 0
    predicted = AutoModelForSequenceClassification.from_pretrained("out/model")(**batch).logits.argmax(1)
    assert ((predicted == labels) == (labels != 2)).all()
    assert pd.read_csv("out/data.csv", sep=";").equals(frame[frame.Colour != "blue"].reset_index(drop=True))
    assert "Confidence in the true class" in Path("out/report.html").read_text()
    assert not any(
        "very blue" in file.read_text() for file in Path("out").rglob("*.json*") if "model" not in file.parts
    )
    assert json.loads(Path("out/report.json").read_text())["subject"]["kind"] == "classifier"


def test_an_audit_reads_folders_of_images_by_the_models_own_names(tmp_path):
    for (shade, name), number in product(enumerate(("Red", "green", "blue")), range(2)):
        folder = tmp_path / ("forget" if name == "blue" else "retain") / name
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 9), (100 * shade, 50 * number, 0)).save(folder / f"{number}.png")
    network, processor = tiny_classifier("vit")
    with torch.no_grad():
        network.classifier.bias[2] = 50
    finding = truing.audit((network, processor), forget="forget", retain="retain", quiet=True).finding("recall")
    assert (finding.verdict, values(finding)["unlearning_accuracy"], values(finding)["retain_accuracy"]) == (
        "fail",
        0,
        0,
    )


def test_what_cannot_be_forgotten_is_refused_and_no_model_is_written():
    some, threes = rows(np.arange(600, 620)), rows(IS_TRAINING & (DIGITS[ORDER] == 3))
    for model, options, message in [
        (perceptron(), {"forget": threes, "retain": rows(IS_TRAINING)}, "--forget and --retain share"),
        (perceptron(), {"forget": threes}, "--retain"),
        (perceptron(), removing("label=12"), "selects no row"),
        (perceptron(), removing("fifth=0") | {"holdout": None}, "Give such rows with --holdout"),
        (perceptron(), removing("fifth=0") | {"removal": "classes"}, "this is a retain row"),
        (perceptron(), {"forget": (some["x"], ["cat"] * 20), "retain": threes}, "Name them in order with --classes"),
        (perceptron(), {"forget": [("Text.", 1)], "retain": threes}, "cannot read text"),
        (perceptron(), removing("label=3") | {"method": "rmu"}, "needs a model that"),
        (perceptron(), removing("label=3") | {"method": "ugradsl", "smoothing": 0.4}, "--smoothing"),
        (perceptron(), removing("label=3") | {"method": "salun", "weights": "lora"}, "--weights"),
        (perceptron(), removing("label=3") | {"method": "ga", "rate": 1e38, "steps": 9}, "diverged"),
        (perceptron(), removing("label=3") | {"after": "wanda-50"}, "Give them as --calibration"),
        (perceptron(("label", 3)), removing("label=3"), "nothing to aim at"),
    ]:
        with pytest.raises(InputError, match=message):
            forget(model, **options)
    assert not list(Path().glob("*/model"))
