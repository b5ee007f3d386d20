import io
import sys
from functools import cache

import numpy as np
import PIL.Image
import pytest
import torch

import truing
from truing.core.subjects import Transform
from truing.data.documents import Document
from truing.data.images import read_image
from truing.data.messages import Message
from truing.data.prompts import Prompt
from truing.models.nn.layers import find_blocks
from truing.testing import tiny_model, tiny_vision_language_model


def noise(seed, size=(48, 40)):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8))


def asking(text, *images):
    return Prompt((Message("user", text, images=tuple(read_image(image, "a test") for image in images)),))


def plain_inputs(processor, text, *images, **options):
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @cache
    def folder(family):
        path = tmp_path_factory.mktemp(family)
        for part in tiny_vision_language_model(family):
            part.save_pretrained(path)
        return path

    return folder


@pytest.mark.parametrize(("family", "splitting"), [("idefics3", True), ("idefics3", False), ("llava", True)])
def test_scores_and_replies_are_those_of_plain_transformers(family, splitting, folder, assert_greedy):
    network, processor = tiny_vision_language_model(family)
    model = truing.load(folder(family), image_splitting=splitting)
    cases = [("What is it?", noise(0)), ("And its colour?", noise(0)), ("Which?", noise(1), noise(2)), ("Hello",)]
    prompts = [asking(*case) for case in cases]
    scores = model.score_tokens([model.encoder.choices(prompt, ["a cat"])[0] for prompt in prompts])
    answer = processor.tokenizer.encode("a cat")
    generations = model.continue_tokens([model.encoder.prompt(prompt) for prompt in prompts], 5)
    for case, score, reply, found in zip(cases, scores, model.reply(prompts, 5), generations, strict=True):
        inputs = plain_inputs(processor, *case, **({} if splitting else {"do_image_splitting": False}))
        length = inputs["input_ids"].shape[1]
        with torch.no_grad():
            whole = {"input_ids": torch.cat([inputs["input_ids"], torch.tensor([answer])], 1), "attention_mask": None}
            log_probs = network(**{**inputs, **whole}).logits[0, length - 1 : -1].log_softmax(-1)
        assert score == pytest.approx(float(log_probs[range(len(answer)), answer].sum()), abs=1e-4)
        pixels = {name: value for name, value in inputs.items() if name.startswith("pixel_")}
        assert_greedy(network, inputs["input_ids"][0].tolist(), found.tokens, **pixels)
        assert len(found.tokens) == 5
        assert reply.text == processor.decode(found.tokens, skip_special_tokens=True).strip()


def test_an_image_passes_the_tower_once_for_a_model_and_its_copies_but_not_for_another_tower(monkeypatch):
    network, processor = tiny_vision_language_model(seed=1)
    passes, features = [], type(network).get_image_features
    monkeypatch.setattr(type(network), "get_image_features", lambda *a, **k: passes.append(1) or features(*a, **k))
    model, image = truing.load((network, processor)), noise(3)
    for one in (
        model,
        model,
        model.transformed(Transform("change", lambda copy: copy.network.lm_head.weight.mul_(2))).load(),
    ):
        one.ask("What is it?", image=image, reply_tokens=1)
    assert len(passes) == 1
    truing.load(tiny_vision_language_model(seed=2)).ask("What is it?", image=image, reply_tokens=1)
    assert len(passes) == 2
    soft = model.encoder.soft_tokens.add("block", 1, lambda _: torch.zeros(1))
    with pytest.raises(IndexError):  # The hooks that read soft tokens have come off.
        network.get_input_embeddings()(torch.tensor([soft]))


def test_pruning_changes_the_language_side_only_and_utility_verifies_it(folder):
    family = "llava"
    text = ["The wheel was trued in a quarter of an hour.", "It then ran straight."]
    report = truing.repair("prune", folder(family), method="magnitude", out="out", limit=2, text=text, reply_tokens=4)
    assert report.finding("utility").metrics["loss_rise"].value != 0
    pruned, (network, _) = truing.load("out"), tiny_vision_language_model(family)
    before = network.state_dict()
    changed = {name for name, weight in pruned.network.state_dict().items() if not torch.equal(weight, before[name])}
    assert changed
    assert all("language_model.layers" in name for name in changed)
    assert find_blocks(network) is network.get_decoder().layers
    assert isinstance(pruned.ask("What is it?", image=noise(0), reply_tokens=1), str)


def test_only_the_answer_is_scored_and_a_placeholder_in_text_stays_text(folder):
    encoder = truing.load(folder("llava")).encoder
    turns = (*asking("Is <image> a tag?", noise(0)).messages, Message("assistant", "It is."))
    (row,) = encoder.document(Document(turns), 512)
    assert sum(token < 0 for token in row.ids) == 16
    assert "Is <image> a tag?" in encoder.decode(row.ids)
    assert encoder.decode([row.ids[position] for position in row.scored]) == "It is."


def test_what_cannot_see_is_refused_with_the_fix(folder, monkeypatch):
    with pytest.raises(truing.InputError, match="reads text only"):
        truing.load(tiny_model()).ask("What is it?", image=noise(0))
    network, processor = tiny_vision_language_model()
    with pytest.raises(truing.InputError, match=r"Pass \(model, processor\)"):
        truing.load((network, processor.tokenizer))
    network.save_pretrained("alone")
    with pytest.raises(truing.InputError, match="processor"):
        truing.load("alone")
    path = folder("llava")
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(truing.InputError, match=r'\[images\] extra with: pip install "diffusers'):
        truing.load(path)


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def test_images_are_read_as_a_viewer_shows_them(write):
    upright, turned = noise(0), PIL.Image.Exif()
    turned[0x0112] = 6
    grey, white = PIL.Image.new("RGB", (4, 4), (128, 128, 128)), PIL.Image.new("RGB", (4, 4), "white")
    for content, seen in [
        (encoded(upright, "BMP"), upright),
        (encoded(upright.rotate(90, expand=True), exif=turned), upright),
        (encoded(upright.convert("CMYK"), "TIFF"), upright),
        (encoded(grey.convert("L")), grey),
        (encoded(PIL.Image.fromarray(np.full((4, 4), 128 * 257, np.uint16))), grey),
        (encoded(PIL.Image.new("RGBA", (4, 4), (0, 0, 0, 0))), white),
    ]:
        assert read_image(content, "a test").open().tobytes() == seen.tobytes()


def test_a_bad_image_is_named(write, folder):
    model = truing.load(folder("llava"))
    for image, message in [
        (write("cut.png", encoded(noise(0))[:200]), "cut.png: cannot decode"),
        (write("text.png", "no pixels"), "text.png: this is no image"),
        ("gone.png", "gone.png does not exist"),
        (7, "and not 7"),
    ]:
        with pytest.raises(truing.InputError, match=message):
            model.ask("What is it?", image=image)
