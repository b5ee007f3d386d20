import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy import ndimage

import truing
from truing.core.errors import InputError
from truing.testing import tiny_classifier, tiny_image_text_model, tiny_model
from truing.vision.likeness.filtering import spectra
from truing.vision.likeness.filtering.filters import Filter, remove_filter

NOISE = torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
GAINS = Filter("fourier", torch.rand(112, 112, generator=torch.Generator().manual_seed(0)))
BLUR, RESIZE = Filter.of_width("blur", 2.5), Filter.of_width("resize", 64)


def grating(cycles, side=224):
    return torch.cos(2 * torch.pi * cycles * torch.arange(side) / side).expand(side, side)


@pytest.mark.parametrize(
    "idle", [Filter.of_width("blur", 0), Filter.of_width("resize", 224), Filter("fourier", torch.ones(112, 112))]
)
def test_the_widest_filter_of_each_form_changes_nothing(idle):
    torch.testing.assert_close(idle(NOISE), NOISE)


@pytest.mark.parametrize("low_pass", [BLUR, RESIZE, GAINS], ids=str)
def test_a_filter_commutes_with_normalisation_at_any_shape_and_keeps_the_precision(low_pass):
    pixels, mean = NOISE[..., :101, :150], torch.tensor([0.48, 0.45, 0.4]).view(3, 1, 1)
    torch.testing.assert_close(low_pass((pixels - mean) / 0.22), (low_pass(pixels) - mean) / 0.22, atol=1e-4, rtol=0)
    assert low_pass(pixels).std() < 0.8 * pixels.std()
    assert low_pass(pixels.bfloat16()).dtype == torch.bfloat16


def test_the_blur_is_scipys_and_scales_with_the_image():
    wanted = ndimage.gaussian_filter(NOISE.numpy(), 2.5, mode="mirror", axes=(2, 3))
    np.testing.assert_allclose(BLUR(NOISE), wanted, atol=1e-5)
    gains = np.exp(-2 * (np.pi * 2.5 * spectra.FREQUENCIES / 224) ** 2)
    np.testing.assert_allclose(spectra.spectrum(BLUR), gains, atol=0.01)
    assert BLUR(grating(14, 448))[200, 224] == pytest.approx(gains[13], abs=1e-3)


def test_fourier_gains_scale_a_grating_by_its_cycles_an_image_and_keep_its_phase():
    for side in (224, 384):
        torch.testing.assert_close(GAINS(grating(9, side)), GAINS.values[0, 9] * grating(9, side), atol=1e-4, rtol=0)
    torch.testing.assert_close(GAINS(grating(9).T), GAINS.values[9, 0] * grating(9).T, atol=1e-4, rtol=0)


def test_contrast_sensitivity_peaks_and_fits_where_it_should():
    cycles = np.linspace(1, 30, 3000)
    assert cycles[spectra.sensitivity(cycles).argmax()] / spectra.DEGREES == pytest.approx(1.83, abs=0.01)
    assert spectra.nearest_sigma() == pytest.approx(2.66, abs=0.011)
    assert spectra.distance_from_people(spectra.spectrum(spectra.sensitivity_filter())) < 0.05


def towered():
    return torch.nn.ModuleDict({"visual": torch.nn.Conv2d(3, 2, 3)}), None


class LikeTimm(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(4, 2, 3))

    def forward_features(self, pixels):
        return self[0](pixels)


def adapted_vit():
    network, processor = tiny_classifier("vit")
    return get_peft_model(network, LoraConfig(target_modules="all-linear")), processor


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: tiny_classifier("resnet"), lambda model, pixels: model(pixels).logits),
        (towered, lambda model, pixels: model.visual(pixels)),
        (lambda: (LikeTimm(), None), lambda model, pixels: model.forward_features(pixels)),
        (lambda: (LikeTimm(), None), lambda model, pixels: model(pixels)),
        (adapted_vit, lambda model, pixels: model(pixel_values=pixels).logits),
        (tiny_image_text_model, lambda model, pixels: model.get_image_features(pixels).pooler_output),
        (lambda: tiny_image_text_model("siglip"), lambda model, x: model(torch.tensor([[5]]), x).image_embeds),
        (lambda: (torch.nn.Conv2d(3, 2, 3), None), lambda model, pixels: model(input=pixels)),
    ],
)
def test_an_attached_filter_acts_once_shows_in_the_fingerprint_and_comes_off(make, call):
    live, low_pass = make(), Filter.of_width("blur", 20)
    model, side = live[0], 32 if hasattr(live[1], "tokenizer") else 8
    pixels = NOISE[..., :side, :side]
    plain, wanted, before = call(model, pixels), call(model, low_pass(pixels)), truing.load(live).fingerprint()
    assert low_pass.apply(model) is model
    assert torch.equal(call(model, pixels), wanted)
    assert truing.load(live).fingerprint() != before
    with pytest.raises(InputError, match="has a filter already"):
        low_pass.apply(model)
    assert torch.equal(call(remove_filter(model), pixels), plain)
    with pytest.raises(InputError, match="no filter to remove"):
        remove_filter(model)
    assert not torch.equal(plain, wanted)


def test_a_model_that_takes_no_pixels_is_refused_by_name():
    with pytest.raises(InputError, match="LlamaForCausalLM is not supported"):
        BLUR.apply(tiny_model()[0])
