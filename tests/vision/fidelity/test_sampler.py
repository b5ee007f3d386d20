"""The exact properties of asynchronous sampling, through real pipelines with tiny random weights."""

import numpy as np
import PIL.Image
import pytest
import torch
from diffusers import DDIMScheduler, EulerDiscreteScheduler, StableDiffusionImg2ImgPipeline
from diffusers.models.attention_processor import AttnProcessor
from hypothesis import given
from hypothesis import strategies as st

from truing import InputError
from truing.models.pipelines.diffusers_utils import shallow_copy
from truing.testing import tiny_pipeline
from truing.vision.fidelity.sampling.masks import GivenMask, read_mask, words_of
from truing.vision.fidelity.sampling.sampler import Sampler
from truing.vision.fidelity.sampling.scheduler import PixelScheduler
from truing.vision.fidelity.sampling.schedules import TimestepSchedule, advance
from truing.vision.fidelity.sampling.unets import CrossAttention, TimestepMap
from truing.vision.fidelity.settings import SamplerOptions

PROMPTS = ["red square and blue disc", "a cat"]
EMPTY, FULL = torch.zeros(1, 1), torch.ones(1, 1)
CONCAVE = ["quadratic", "piecewise", "exponential"]


def sampled(pipeline, **options):
    return Sampler(SamplerOptions(**options)).apply(pipeline)


def latents(pipeline, prompt=PROMPTS, steps=3, **options):
    options = {"generator": torch.Generator().manual_seed(0), "output_type": "latent", **options}
    return pipeline(prompt, num_inference_steps=steps, **options).images


def assert_same(one, other):
    # Rounding differs, and guidance and the division by a small signal make that some hundred times larger.
    assert (one - other).abs().max() < 1e-4 * other.abs().max()


def ddim(steps, **config):
    scheduler = DDIMScheduler(**{"steps_offset": 1, "clip_sample": False, "set_alpha_to_one": False, **config})
    scheduler.set_timesteps(steps)
    return scheduler


def timestep_history(schedule, strengths):
    steps, places = len(strengths), [torch.tensor(float(len(strengths)), dtype=torch.float64)]
    for left, strength in zip(range(steps, 0, -1), strengths, strict=True):
        places.append(advance(places[-1], torch.tensor(strength, dtype=torch.float64), schedule, left, steps))
    return torch.stack(places[1:])


@pytest.mark.parametrize(
    ("schedule", "strength", "expected"),
    [
        ("linear", 0.5, [981, 501, 21, 1]),
        ("quadratic", 0.5, [990.8, 626, 30.8, 1]),
        ("quadratic", 0.7, [994.72, 676, 34.72, 1]),
        ("piecewise", 0.5, [991, 751, 31, 1]),
        ("exponential", 0.5, [985.122, 562.230, 26.663, 1]),
    ],
)
def test_the_schedules_are_the_papers_curves(schedule, strength, expected):
    places = timestep_history(schedule, [strength] * 50)[[0, 24, 48, 49]]
    assert (1 + 20 * places).tolist() == pytest.approx(expected, abs=1e-3)
    assert TimestepSchedule(ddim(50), "cpu").call(places.float()).tolist() == [round(one) for one in expected]


@given(st.sampled_from(CONCAVE), st.lists(st.sampled_from([0.0, 0.3, 0.7, 1.0]), min_size=1, max_size=40))
def test_under_any_masks_a_timestep_never_rises_never_leads_and_ends_on_time(schedule, strengths):
    scheduler = ddim(len(strengths))
    timesteps = TimestepSchedule(scheduler, "cpu").call(timestep_history(schedule, strengths).float())
    assert (timesteps.diff() <= 0).all()
    assert (scheduler.timesteps <= timesteps).all()
    assert timesteps[0] <= 999
    assert timesteps[-1] == 1


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("schedule", CONCAVE)
def test_a_perfect_denoiser_gives_the_same_image_under_any_masks(prediction, schedule):
    class Flickering:
        def first(self, _):
            return 0.7 * (torch.rand(2, 5, 7) > 0.5)

        refreshed = first

    torch.manual_seed(0)
    scheduler = PixelScheduler(ddim(10, prediction_type=prediction, set_alpha_to_one=True), schedule, Flickering())
    clean, noise = torch.randn(2, 2, 3, 5, 7)
    sample = None
    for _ in range(10):
        signal = scheduler.alphas_cumprod[scheduler.timestep_map(clean)][:, None]
        on_course = signal.sqrt() * clean + (1 - signal).sqrt() * noise
        assert sample is None or torch.allclose(sample, on_course, atol=1e-3)
        output = noise if prediction == "epsilon" else signal.sqrt() * noise - (1 - signal).sqrt() * clean
        (sample,) = scheduler.step(output, None, on_course if sample is None else sample)
    assert torch.allclose(sample, clean, atol=1e-3)


@pytest.mark.parametrize("spacing", ["leading", "trailing", "linspace"])
@pytest.mark.parametrize("steps", [1, 7, 30, 50])
def test_an_empty_mask_takes_ddims_steps_at_any_spacing(spacing, steps):
    own = ddim(steps, timestep_spacing=spacing, clip_sample=True)
    ours, sample = PixelScheduler(own, "quadratic", GivenMask([EMPTY])), torch.linspace(-1, 1, 12).view(1, 3, 2, 2)
    for timestep in own.timesteps:
        assert (ours.timestep_map(sample) == timestep).all()
        theirs, mine = (
            one.step(sample.cos(), timestep, sample, eta=1, generator=torch.Generator(), return_dict=False)[0]
            for one in (own, ours)
        )
        assert torch.allclose(mine, theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("sd1", {}),
        ("sd1", {"eta": 1.0, "height": 24, "width": 40, "num_images_per_prompt": 2}),
        ("sd2", {"eta": 1.0, "guidance_rescale": 0.5}),
        ("sd2", {"guidance_scale": 1.0}),
        ("sdxl", {}),
        ("sdxl", {"eta": 1.0, "height": 40, "width": 24, "negative_prompt": ["blue", "red"]}),
    ],
)
def test_an_empty_mask_is_the_base_pipeline_and_attention_is_not(base_pipeline, family, options):
    ordinary, pipeline = latents(base_pipeline(family), **options), sampled(base_pipeline(family))
    assert_same(latents(pipeline, mask=EMPTY, **options), ordinary)
    assert (latents(pipeline, **options) - ordinary).abs().max() > 1e-2 * ordinary.abs().max()
    assert all(trace.timesteps.shape == (3, *ordinary.shape[2:]) for trace in pipeline.trace)
    assert all(len(trace.timesteps[1].unique()) > 1 or trace.strengths[0].all() for trace in pipeline.trace)
    assert torch.equal(latents(base_pipeline(family), **options), ordinary)
    assert not any(module._forward_hooks for module in base_pipeline(family).unet.modules())


def test_the_linear_schedule_no_strength_and_no_object_are_ordinary_too(base_pipeline):
    ordinary = latents(base_pipeline(), "a cat")
    assert_same(latents(sampled(base_pipeline(), schedule="linear"), "a cat"), ordinary)
    assert_same(latents(sampled(base_pipeline()), "a cat", objects={"cat": 0}), ordinary)
    assert_same(latents(sampled(base_pipeline()), "a cat", objects=[]), ordinary)


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
@torch.no_grad()
def test_each_block_gets_each_pixels_own_timestep(base_pipeline, family):
    unet, generator = base_pipeline(family).unet, torch.Generator().manual_seed(0)
    sample, text = torch.randn(2, 4, 10, 13, generator=generator), torch.zeros(2, 5, unet.config.cross_attention_dim)
    added = {"text_embeds": torch.randn(2, 32, generator=generator), "time_ids": torch.ones(2, 6)}
    is_late = torch.rand(2, 10, 13, generator=generator) > 0.5
    blocks = [block for block in unet.modules() if hasattr(block, "time_emb_proj")]

    def additions(timestep):
        """What stands between each block's first convolution and its second norm."""
        seen = {}
        hooks = [
            block.norm2.register_forward_pre_hook(lambda _, given, block=block: seen.update({block: given[0]}))
            for block in blocks
        ]
        hooks += [block.conv1.register_forward_hook(lambda *call: 0 * call[2], prepend=True) for block in blocks]
        unet(sample, timestep, text, added_cond_kwargs=added)
        for hook in hooks:
            hook.remove()
        return seen

    early, late = additions(100), additions(900)
    with TimestepMap(unet, lambda _: torch.where(is_late, 900, 100)).applied():
        mixed = additions(0)
    for block in blocks:
        stride = {13: 1, 7: 2, 4: 4, 2: 8}[mixed[block].shape[-1]]
        expected = torch.where(is_late[:, None, ::stride, ::stride], late[block], early[block])
        assert torch.allclose(mixed[block], expected, atol=1e-5)


@pytest.mark.parametrize(("family", "layers"), [("sd1", 3), ("sdxl", 8)])
@torch.no_grad()
def test_the_attention_read_is_the_networks_own_at_a_quarter_of_the_side(family, layers):
    unet, own = tiny_pipeline(family).unet, []
    inputs = (torch.randn(4, 4, 16, 24), 500, torch.randn(4, 5, unet.config.cross_attention_dim))
    added = {"added_cond_kwargs": {"text_embeds": torch.ones(4, 32), "time_ids": torch.ones(4, 6)}}
    attention = CrossAttention(unet, 2)

    def read():
        with attention.recording():
            unet(*inputs, **added)
        return attention.pop_mean()

    plain = read()
    unet.fuse_qkv_projections()
    assert torch.allclose(read(), plain, atol=1e-5)
    unet.set_attn_processor(AttnProcessor())
    for layer in (layer for layer in unet.modules() if getattr(layer, "is_cross_attention", False)):
        layer.get_attention_scores = lambda *given, of=layer.get_attention_scores: own.append(of(*given)) or own[-1]
    unet(*inputs, **added)
    quarter = [scores.unflatten(0, (4, -1))[2:].mean(1) for scores in own if scores.shape[1] == 4 * 6]
    assert len(quarter) == layers
    assert torch.allclose(plain, torch.stack(quarter).mean(0).mT, atol=1e-5)


def test_a_dynamic_mask_starts_whole_and_the_larger_strength_wins(base_pipeline):
    pipeline = sampled(base_pipeline())

    def second_mask(objects):
        latents(pipeline, PROMPTS[0], steps=2, objects=objects)
        assert (pipeline.trace[0].strengths[0] == 0.5).all()
        return pipeline.trace[0].strengths[1]

    square, disc = second_mask({"square": 0.5}), second_mask({"disc": 0.5})
    assert 0 < square.count_nonzero() < square.numel()
    assert not torch.equal(square, disc)
    assert torch.equal(second_mask({"square": 0.5, "disc": 0.25}), torch.maximum(square, disc / 2))


def test_the_controls_cover_everything_or_the_same_area_elsewhere(base_pipeline):
    masks = {}
    for kind in ("dynamic", "random", "everywhere"):
        pipeline = sampled(base_pipeline(), mask=kind)
        latents(pipeline, "a cat", steps=2)
        masks[kind] = pipeline.trace[0].strengths[1] > 0
    assert masks["everywhere"].all()
    assert masks["random"].sum() == masks["dynamic"].sum()
    assert not torch.equal(masks["random"], masks["dynamic"])


@pytest.mark.parametrize("has_generator", [True, False])
def test_a_fixed_mask_comes_from_an_ordinary_run_and_the_second_run_has_the_same_noise(base_pipeline, has_generator):
    pipeline, calls = sampled(base_pipeline(), mask="fixed"), []

    def draw(**options):
        torch.manual_seed(1)
        return latents(pipeline, eta=1.0, **({} if has_generator else {"generator": None}), **options)

    fixed = draw(callback_on_step_end=lambda _, step, __, given: calls.append(step) or given)
    masks = [trace.strengths for trace in pipeline.trace]
    assert all((mask == mask[0]).all() and mask.any() and not mask.all() for mask in masks)
    assert calls == [0, 1, 2]
    assert torch.equal(draw(mask=[mask[0] for mask in masks]), fixed)


def test_a_thin_stroke_survives_the_shrinking_of_its_mask():
    stroke = torch.zeros(64, 64).index_fill(1, torch.tensor([1]), 1)
    assert GivenMask([stroke]).first(torch.zeros(1, 4, 8, 8)).sum() == 8


def test_slow_pixels_stay_finite_where_the_last_timestep_has_no_signal(base_pipeline):
    config = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing", "prediction_type": "v_prediction"}
    assert latents(sampled(shallow_copy(base_pipeline("sd2"), scheduler=ddim(10, **config))), steps=10).isfinite().all()


def test_an_image_is_the_same_in_any_batch(base_pipeline):
    pipeline, seeds = (
        sampled(base_pipeline("sdxl")),
        lambda *numbers: [torch.Generator().manual_seed(n) for n in numbers],
    )
    together = latents(pipeline, generator=seeds(1, 2), objects=[["red square"], None], eta=1.0)
    assert_same(latents(pipeline, "a cat", generator=seeds(2), eta=1.0), together[1:])


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "CMYK", "RGBA", "rotated"])
def test_a_drawn_mask_reads_as_a_viewer_shows_it(base_pipeline, tmp_path, mode):
    wanted = np.zeros((32, 48), bool)
    wanted[:16, :16] = True
    image, path, exif = PIL.Image.fromarray(wanted), tmp_path / "mask.tif", PIL.Image.Exif()
    if mode == "rotated":
        image, path, exif[274] = image.convert("L").rotate(90, expand=True), tmp_path / "mask.jpg", 6
    elif mode == "RGBA":
        image = PIL.Image.fromarray(np.uint8(~wanted[..., None] * [0, 0, 0, 255]))
    (image if mode == "rotated" else image.convert(mode)).save(path, exif=exif)
    assert np.array_equal(read_mask(path), wanted)
    pipeline = sampled(base_pipeline())
    latents(pipeline, "a cat", steps=2, mask=path, height=32, width=48)
    assert np.array_equal(pipeline.trace[0].timesteps[0] > 501, wanted[::2, ::2])


def test_an_objects_tokens_are_found_by_their_offsets(base_pipeline):
    assert words_of(base_pipeline(), "Red  square and a cat", None, 0.7) == [([2], 0.7), ([5, 6, 7], 0.7)]
    assert words_of(base_pipeline(), "Red  square and a cat", "red square", 0.3) == [([1, 2], 0.3)]
    assert words_of(base_pipeline(), "a disc" + " and" * 50 + " a cat", None, 0.7) == [([2], 0.7)]


def test_the_twin_shares_the_weights_keeps_its_sampler_and_saves_as_a_base_pipeline(tmp_path):
    given = tiny_pipeline()
    pipeline = sampled(sampled(given), strength=0.3).to(torch.bfloat16)
    assert isinstance(pipeline, type(given))
    assert pipeline.unet is given.unet
    assert latents(pipeline, steps=2).dtype == torch.bfloat16
    assert pipeline.trace[0].strengths.max() == pytest.approx(0.3)
    for name, one in {"given": given, "twin": pipeline}.items():
        one.save_config(tmp_path / name)
    assert len({path.read_text() for path in tmp_path.glob("*/model_index.json")}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objects": ["dog"]}, "'dog' is not in the prompt"),
        ({"objects": ["ca"]}, "'ca' is not in the prompt"),
        ({"objects": {"cat": 2}}, "between 0 and 1"),
        ({"objects": [["cat"], ["cat"]]}, "2 lists of objects for 1 prompt"),
        ({"objects": "cat", "prompt": "and " * 50 + "cat"}, "beyond the 48 tokens"),
        ({"objects": "cat", "mask": FULL}, "one or the other"),
        ({"mask": torch.ones(1, 2, 2)}, "rows and columns"),
        ({"mask": PIL.Image.new("RGBA", (4, 4))}, "light all over"),
        ({"prompt": None, "prompt_embeds": torch.zeros(1, 48, 64)}, "Give a prompt, or a mask"),
        ({"denoising_end": 0.8}, "denoising_end"),
    ],
)
def test_a_call_that_cannot_work_is_refused(base_pipeline, options, message):
    with pytest.raises(InputError, match=message):
        sampled(base_pipeline("sdxl"))(**{"prompt": "a cat", **options})


@pytest.mark.parametrize("sampler", [Sampler(SamplerOptions(mask="everywhere")), Sampler(SamplerOptions(), FULL > 0)])
def test_objects_are_refused_where_they_would_change_nothing(base_pipeline, sampler):
    with pytest.raises(InputError, match="no use for objects"):
        sampler.apply(base_pipeline())("a cat", objects={"cat": 0.2})


def test_what_is_not_supported_is_refused_by_name(base_pipeline):
    refused = {
        "EulerDiscreteScheduler": shallow_copy(base_pipeline(), scheduler=EulerDiscreteScheduler()),
        "thresholding=True": shallow_copy(base_pipeline(), scheduler=DDIMScheduler(thresholding=True)),
        "prediction_type='sample'": shallow_copy(base_pipeline(), scheduler=DDIMScheduler(prediction_type="sample")),
        "StableDiffusionImg2ImgPipeline": shallow_copy(base_pipeline(), StableDiffusionImg2ImgPipeline),
        "resnet_time_scale_shift='scale_shift'": tiny_pipeline(resnet_time_scale_shift="scale_shift"),
        "ResnetDownsampleBlock2D": tiny_pipeline(down_block_types=["ResnetDownsampleBlock2D"] * 4),
    }
    for name, pipeline in refused.items():
        with pytest.raises(InputError, match=name):
            sampled(pipeline)
    changed = sampled(base_pipeline())
    changed.scheduler = EulerDiscreteScheduler()
    with pytest.raises(InputError, match="EulerDiscreteScheduler"):
        changed("a cat")
