import copy
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_model
from torch import nn

import truing
from truing import InputError
from truing.compression.settings import Int4, Magnitude
from truing.compression.sparsity import Sparsity
from truing.core.scope import Scope
from truing.core.subjects import Transform
from truing.data.images import read_image
from truing.testing import tiny_classifier
from truing.training.settings import Finetune

TEXTS = ["A long sentence about the weather in spring.", "Short.", "It holds <|pad|> as text."]
ROWS = list(np.random.default_rng(0).normal(size=(5, 4)))


def pictures(mode="RGB"):
    pixels = np.random.default_rng(0).integers(256, size=(3, 11, 9, 3), dtype=np.uint8)
    return [read_image(Image.fromarray(one).convert(mode), "a picture") for one in pixels]


def stored(parts, folder):
    for part in parts:
        part.save_pretrained(folder)
    return truing.load(folder)


def perceptron(*last):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 3), *last)


@pytest.mark.parametrize(("family", "config"), [("bert", {}), ("llama", {}), ("llama", {"pad_token_id": None})])
def test_a_text_classifier_gives_each_row_the_logits_that_it_has_alone(family, config, tmp_path):
    network, tokenizer = tiny_classifier(family, **config)
    alone = [network(**tokenizer(text, split_special_tokens=True, return_tensors="pt")).logits for text in TEXTS]
    for model in (truing.load((network, tokenizer)), stored((network, tokenizer), tmp_path)):
        assert (model.kind, model.classes) == ("classifier", ("red", "green", "blue"))
        assert torch.allclose(model.logits(TEXTS), torch.cat(alone), atol=1e-6)


def test_pairs_are_read_as_pairs_and_long_text_is_cut_at_the_context():
    network, tokenizer = tiny_classifier("roberta")
    model = truing.load(network, tokenizer=tokenizer)
    expected = network(**tokenizer(TEXTS[0], TEXTS[1], return_tensors="pt")).logits
    assert torch.allclose(model.logits([(TEXTS[0], TEXTS[1]), ("word " * 500, "end")])[:1], expected, atol=1e-6)


@pytest.mark.parametrize("family", ["vit", "resnet"])
def test_an_image_classifier_reads_images_bytes_and_ready_pixels_alike(family, tmp_path):
    network, processor = tiny_classifier(family)
    model, images = stored((network, processor), tmp_path), pictures()
    ready = processor([image.open() for image in images], return_tensors="pt")["pixel_values"]
    raw = [np.asarray(image.open()) for image in images]
    for inputs in (images, raw, [one.transpose(2, 0, 1) for one in raw], list(ready.numpy())):
        assert torch.allclose(model.logits(inputs), network(ready).logits, atol=1e-5)
    assert "no image processor" in truing.load(network).feed.why_not(images[0])


def test_a_plain_module_is_measured_without_dropout_and_left_as_it_was():
    module = perceptron()
    before = copy.deepcopy(module.state_dict())
    logits = truing.load(module).logits(ROWS)
    assert all(layer.training for layer in module.modules())
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    assert torch.allclose(logits, module.eval()(torch.tensor(np.stack(ROWS)).float()))


def test_probabilities_and_a_lone_output_become_logits():
    plain, soft = (truing.load(perceptron(*last)).logits(ROWS) for last in ((), (nn.Softmax(1),)))
    assert torch.allclose(plain.softmax(1), soft.softmax(1), atol=1e-6)
    lone = nn.Linear(4, 1)
    shares = truing.load(lone).logits(ROWS).softmax(1)[:, 1:]
    assert torch.allclose(shares, lone(torch.tensor(np.stack(ROWS)).float()).sigmoid(), atol=1e-6)


@pytest.mark.parametrize("sigmoid", [nn.Sigmoid(), torch.sigmoid, nn.functional.sigmoid, lambda z: z.sigmoid()[:, 0]])
def test_a_module_that_ends_in_a_sigmoid_gives_its_logit_and_a_gate_inside_one_changes_nothing(sigmoid):
    torch.manual_seed(0)
    module = nn.Linear(4, 1)
    plain = truing.load(module).logits(ROWS)
    assert set(plain.argmax(1).tolist()) == {0, 1}
    with module.register_forward_hook(lambda _, __, logit: sigmoid(logit)):
        assert torch.allclose(truing.load(module).logits(ROWS), plain, atol=1e-5)
    with module.register_forward_hook(lambda _, __, logit: sigmoid(logit) / 2):
        assert torch.allclose(truing.load(module).logits(ROWS)[:, 1], plain[:, 1].sigmoid() / 2)


def test_a_plain_module_reads_images_in_its_own_channels_and_text_through_a_transform():
    grey = nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert torch.equal(truing.load(grey).logits(pictures()), truing.load(grey).logits(pictures("L")))
    bag = nn.EmbeddingBag(256, 3)
    assert "transform" in truing.load(bag).feed.why_not("text")
    assert truing.load((bag, lambda text: list(text.encode()[:4]))).logits(TEXTS).shape == (3, 3)


def test_features_are_what_the_last_linear_layer_reads():
    module = perceptron().eval()
    logits, features = truing.load(module).with_features(module, ROWS)
    assert torch.allclose(module[-1](features), logits)
    assert logits.requires_grad
    assert not features.requires_grad


def test_a_saved_module_loads_back_through_safetensors_and_beside_the_live_one(tmp_path):
    model = truing.load(perceptron())
    model.transformed(Transform("change", lambda other: other.network[0].weight.mul_(2))).load().save(
        tmp_path / "model"
    )
    again = perceptron()
    load_model(again, tmp_path / "model" / "state_dict.safetensors")
    assert torch.equal(model.complete(tmp_path / "model").logits(ROWS), truing.load(again).logits(ROWS))
    assert not torch.equal(model.logits(ROWS), truing.load(again).logits(ROWS))
    with pytest.raises(InputError, match=r"load_model\(module"):
        truing.load(tmp_path / "model")
    with pytest.raises(InputError, match="does not fit this Linear"):
        truing.load(nn.Linear(4, 3)).complete(tmp_path / "model").logits(ROWS)


def test_an_adapter_is_merged_whether_live_or_stored(tmp_path):
    network, tokenizer = tiny_classifier()
    stored((network, tokenizer), tmp_path / "base")
    adapted = get_peft_model(network, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    adapted.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    live = truing.load((adapted, tokenizer))
    for model in (stored([adapted], tmp_path / "adapter"), live.transformed(Transform("copy", lambda _: None)).load()):
        assert torch.allclose(model.logits(TEXTS), live.logits(TEXTS), atol=1e-5)


def test_steps_reach_convolutions_in_any_layout_and_spare_the_head(tmp_path):
    network, processor = tiny_classifier("resnet")
    model = truing.load((network.to(memory_format=torch.channels_last), processor))
    kernels = [name for name, weight in network.named_parameters() if weight.ndim == 4]
    pruned, rounded = (
        dict(
            model.transformed(Transform("change", lambda other, step=step: step.apply(other, tmp_path)))
            .load()
            .network.named_parameters()
        )
        for step in (Magnitude().build(Sparsity(Fraction(1, 2)), model, Scope()), Int4().build(None, model, Scope()))
    )
    for name, weight in network.named_parameters():
        assert torch.equal(weight, rounded[name]) == (name not in kernels)
        assert int((pruned[name] != weight).sum()) == (weight.numel() // 2 if name in kernels else 0)


def test_a_step_that_needs_text_is_refused():
    with pytest.raises(InputError, match="needs a model that scores given text"):
        Finetune.require(truing.load(perceptron()))


def test_what_cannot_work_is_refused_with_its_fix():
    for action, message in {
        (lambda: truing.load(tiny_classifier()[0])): "needs its tokenizer",
        (lambda: truing.load(nn.ReLU())): "no plain, initialised weights",
        (lambda: truing.load(perceptron(), device="cpu")): "runs where it is",
        (lambda: truing.load(perceptron()).logits([np.zeros(7)])): "cannot read these inputs",
        (lambda: truing.load(perceptron(), classes="a,b").class_count(ROWS[0])): "has 2 names",
        (lambda: truing.check("utility", perceptron())): "Give them with --labelled",
    }.items():
        with pytest.raises(InputError, match=message):
            action()


def test_what_a_transform_is_bound_to_is_part_of_the_fingerprint():
    module = torch.nn.Linear(2, 2)

    def scaled(row, by):
        return torch.tensor(row) * by

    def closure(by):
        return lambda row: scaled(row, by)

    for make in (closure, lambda by: partial(scaled, by=by)):
        one, again, other = (truing.load((module, make(by))).fingerprint() for by in (2, 2, 3))
        assert one == again != other
