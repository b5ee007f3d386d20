import numpy as np
import pytest
import torch
from PIL import Image

import truing
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.subjects import Capability
from truing.models.image_text.loading import open_encoder
from truing.models.image_text.model import grid_boxes
from truing.testing import tiny_classifier, tiny_image_text_model

TEXTS = ["a cat", "a photo of a very large dog", "a bird"]
IMAGES = [Image.fromarray(one) for one in np.random.default_rng(0).integers(0, 256, (3, 40, 56, 3), dtype=np.uint8)]


@pytest.fixture(params=["clip", "siglip"])
def live(request):
    return tiny_image_text_model(request.param)


def test_cosines_are_those_of_the_models_own_forward_pass_from_a_folder_and_at_any_batch_size(live, tmp_path):
    network, processor = live
    for part in live:
        part.save_pretrained(tmp_path / "model")
    inputs = processor(text=TEXTS, images=IMAGES, padding="max_length", max_length=32, return_tensors="pt")
    own = network(input_ids=inputs["input_ids"], pixel_values=inputs["pixel_values"])
    for model in (truing.load(live), truing.load(tmp_path / "model", batch_size=2)):
        assert Capability.MATCH in model.capabilities
        torch.testing.assert_close(model.embed_texts(TEXTS), own.text_embeds)
        torch.testing.assert_close(model.embed_images(IMAGES), own.image_embeds)
    assert len({tuple(row) for row in own.text_embeds.tolist()}) == 3
    assert model.embed_images([]).shape == model.embed_texts([]).shape == (0, own.text_embeds.shape[1])


def test_a_long_text_is_cut_and_can_be_told_beforehand(live):
    model, long = truing.load(live), "a cat " * 40
    assert model.text_tokens(long) > model.context > model.text_tokens("a cat")
    torch.testing.assert_close(*model.embed_texts([long, long + "and a dog"]))


def test_a_match_has_a_gradient_in_the_pixels(live):
    model = truing.load(live)
    pixels = model.pixels(IMAGES).requires_grad_()
    (model.features(model.network, pixels) @ model.embed_texts(TEXTS).T).sum().backward()
    assert pixels.grad.abs().sum() > 0


def test_patches_and_crops_lie_in_the_joint_space(live):
    model = truing.load(live)
    patches = model.embed_patches(IMAGES)
    assert patches.shape == (3, 4, 4, model.embed_texts(TEXTS).shape[1])
    torch.testing.assert_close(patches.norm(dim=-1), torch.ones(3, 4, 4))
    boxes = grid_boxes(IMAGES[0].size, 2, 3)
    assert (boxes[0], boxes[2], boxes[-1]) == ((0, 0, 18, 20), (37, 0, 56, 20), (37, 20, 56, 40))
    changed = IMAGES[0].copy()
    changed.paste("red", boxes[4])
    moved = (model.embed_crops(IMAGES[0], boxes) - model.embed_crops(changed, boxes)).norm(dim=1)
    assert (moved > 1e-5).tolist() == [False, False, False, False, True, False]


def test_what_is_no_whole_clip_or_siglip_is_refused_by_name(tmp_path):
    network, processor = tiny_image_text_model("siglip")
    with pytest.raises(InputError, match=r"Pass \(model, processor\)"):
        truing.load(network)
    network.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="has no whole processor"):
        truing.load(tmp_path)
    processor.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("SiglipModel", "Siglip2Model"))
    with pytest.raises(InputError, match="is a Siglip2Model, which is not supported"):
        truing.load(tmp_path)
    with pytest.raises(InputError, match=r"--encoder: .* is no image-text model"):
        open_encoder(Scope(opener=truing.load), "encoder", tiny_classifier("vit"))
