"""The check and the repair through the commands. A painter and a scorer that work by rule make the truth known."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch
from diffusers import DiffusionPipeline, PNDMScheduler
from safetensors.torch import load_file, save_file

import truing
from truing import InputError
from truing.data.images import as_pillow
from truing.models.pipelines.diffusers_utils import shallow_copy
from truing.models.pipelines.model import GeneratedImage, TextToImage
from truing.models.pipelines.weights import StoredPipeline
from truing.testing import shapes, tiny_image_text_model

PROMPTS = list(shapes.PROMPTS[::2])
SHORT = {"limit": 2, "sampling_steps": 2, "images_per_prompt": 1, "quiet": True}
SHORT_FLAGS = ("--limit", 2, "--sampling-steps", 2, "--images-per-prompt", 1, "--quiet")


def painted(things, seed):
    return shapes.scene(things, np.random.default_rng(seed))


class Painter(DiffusionPipeline):
    """Draws those of a prompt's things that `choose` returns. None stands for its safety checker."""

    def __init__(self):
        self.register_to_config()

    def __call__(self, prompt, generator, output_type, height=None):
        chosen = [self.choose(shapes.things_in(text)) for text in prompt]
        images = [painted(things or [], one.initial_seed()) for things, one in zip(chosen, generator, strict=True)]
        return SimpleNamespace(images=images, nsfw_content_detected=[things is None for things in chosen])


@pytest.fixture(scope="module")
def reader():
    """A scorer whose embedding says which things an image shows or a text names."""

    def embedded(lists):
        rows = [[thing in things for thing in shapes.THINGS] + [0.1] for things in lists]
        return torch.nn.functional.normalize(torch.tensor(rows).view(-1, 13))

    model = truing.load(tiny_image_text_model())
    model.embed_texts = lambda texts: embedded(map(shapes.things_in, texts))
    model.embed_images = lambda images: embedded(shapes.things_seen(np.array(as_pillow(one)) / 255) for one in images)
    return model


@pytest.fixture
def run_check(reader):
    def run_check(choose, **options):
        painter = Painter()
        painter.choose = choose
        options = {"prompts": PROMPTS, "scorer": reader, "images_per_prompt": 1, "quiet": True, **options}
        return truing.check("prompt-fidelity", painter, **options).findings[0]

    return run_check


def test_a_faithful_pipeline_passes(run_check):
    finding = run_check(lambda things: things)
    assert (finding.verdict, finding.metrics["missing_rate"].value) == ("pass", 0)
    assert finding.metrics["prompt_score"].value == pytest.approx(1, abs=1e-4)
    assert finding.metrics["prompt_score"].control < 0.25
    assert finding.metrics["prompt_score"].n == len(PROMPTS)
    assert len(finding.galleries[0].tiles) == 8


def test_a_pipeline_that_drops_the_second_object_fails_and_the_object_is_named(run_check):
    finding = run_check(lambda things: things[:1])
    assert (finding.verdict, finding.metrics["missing_rate"].value) == ("fail", 0.5)
    assert finding.metrics["weakest_object_score"].value < 0.1 < finding.metrics["object_score"].value
    assert all(prompt.endswith(f"and {name}") for name, prompt, *_ in finding.tables[0].rows)


@pytest.mark.parametrize("things", [[], ["red square"]])
def test_a_pipeline_that_ignores_its_prompts_never_passes(run_check, things):
    finding = run_check(lambda _: things)
    assert finding.verdict == "fail"
    assert "no better than they match the others" in finding.summary


def test_blanked_images_are_unscored_and_too_many_leave_it_open(run_check):
    finding = run_check(lambda things: None if "red" in " ".join(things) else things)
    assert (finding.verdict, finding.unscored) == ("inconclusive", sum("red" in prompt for prompt in PROMPTS))
    assert any("safety checker" in note for note in finding.notes)


def test_with_nothing_to_score_or_to_compare_with_it_is_open(run_check):
    assert run_check(lambda _: None, limit=3, out="blank").verdict == "inconclusive"
    assert run_check(lambda things: things, limit=1, out="one").verdict == "inconclusive"


def test_a_stored_image_that_is_damaged_is_named_and_unscored(run_check, tmp_path):
    run_check(lambda things: things, out="run", limit=12)
    (tmp_path / "run/evidence/unchanged.embeddings.jsonl").unlink()
    damaged = next((tmp_path / "run/images").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:60])
    finding = run_check(lambda things: things, out="run", limit=12)
    assert finding.unscored == 1
    assert any(damaged.name in note for note in finding.notes)


@pytest.mark.parametrize(
    ("before", "after", "verdict"), [(1, 2, "pass"), (2, 2, "fail"), (2, 1, "fail"), (2, 0, "inconclusive")]
)
def test_a_sampler_must_show_a_gain_even_where_nothing_was_missing(
    base_pipeline, reader, monkeypatch, before, after, verdict
):
    def generate(self, prompts, seeds, *_):
        things = [shapes.things_in(prompt)[: after if self.sampler else before] for prompt in prompts]
        return [GeneratedImage(np.uint8(255 * painted(*pair))) for pair in zip(things, seeds, strict=True)]

    monkeypatch.setattr(TextToImage, "generate", generate)
    options = SHORT | {
        "limit": 16,
        "config": {"checks": {"prompt-fidelity": {"limits": {"prompt_score": {"min": -1}}}}},
    }
    report = truing.repair("async-sampler", base_pipeline(), prompts=PROMPTS, scorer=reader, out="run", **options)
    assert report.verdict == verdict


def test_the_artefact_gives_the_verified_images_in_the_users_own_code(cli, base_pipeline, folder, scorer, tmp_path):
    shutil.copytree(folder("sdxl"), "xl")
    size = ("--height", 24, "--width", 40)
    code, *_ = cli("repair", "async-sampler", "xl", "--scorer", scorer, "--out", "run", *size, *SHORT_FLAGS)
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert code in (1, 3)
    pairs, timesteps = report["findings"][1]["galleries"]
    assert pairs["headings"] == ["Before", "After", "Mask"]
    assert np.shape(timesteps["tiles"][0]["heat"]) == (12, 20)

    def first(table):
        return json.loads((tmp_path / f"run/evidence/{table}.jsonl").read_text().splitlines()[0])

    drawing, original = first("repaired.unchanged.drawings"), first("original.unchanged.drawings")
    item = json.loads((tmp_path / "run" / report["findings"][1]["evidence"]).read_text().splitlines()[0])
    assert drawing["seed"] == original["seed"]
    assert drawing["image"] != original["image"]
    shutil.rmtree("xl")
    pipeline = truing.load("run").apply(base_pipeline("sdxl"))
    options = {"num_inference_steps": 2, "height": 24, "width": 40, "objects": list(item["objects"])}
    image = pipeline(item["prompt"], generator=torch.Generator().manual_seed(drawing["seed"]), **options).images[0]
    assert np.abs(np.int16(image) - np.int16(PIL.Image.open(tmp_path / "run" / drawing["image"]))).max() <= 1
    assert truing.load(pipeline).describe()["sampler"]["schedule"] == "quadratic"
    with pytest.raises(InputError, match=r'not to be found\. If it has moved, put its new place under "pipeline"'):
        truing.audit("run", scorer=scorer)


def test_another_scheduler_is_refused_by_name_unless_both_sides_use_ddim(base_pipeline, scorer):
    given = shallow_copy(base_pipeline(), scheduler=PNDMScheduler(steps_offset=1, skip_prk_steps=True))
    with pytest.raises(InputError, match=r"has PNDMScheduler\. Add --ddim"):
        truing.repair("async-sampler", given, scorer=scorer, out="run", **SHORT)
    with pytest.raises(InputError, match="--eta has no effect on a StableDiffusionPipeline with PNDMScheduler"):
        truing.check("prompt-fidelity", given, scorer=scorer, eta=1, **SHORT)
    report = truing.repair("async-sampler", given, scorer=scorer, ddim=True, schedule="linear", out="run", **SHORT)
    assert report.finding("prompt-fidelity").changes["prompt_score"].value == pytest.approx(0, abs=1e-4)
    assert report.verdict != "pass"
    assert not truing.load("run").apply(given).scheduler.config.clip_sample
    assert (type(given.scheduler), given.scheduler.num_inference_steps) == (PNDMScheduler, None)
    with pytest.raises(InputError, match="verified on a live pipeline"):
        truing.audit("run", scorer=scorer)


def test_a_drawn_mask_travels_with_the_artefact_and_a_changed_artefact_is_refused(
    folder, base_pipeline, scorer, tmp_path
):
    shutil.copytree(folder(), "sd")
    PIL.Image.fromarray(np.arange(64).reshape(8, 8) % 8 < 2).save("left.png")
    truing.repair("async-sampler", "sd", scorer=scorer, mask_image="left.png", out="run", **SHORT)
    (tmp_path / "left.png").unlink()
    pipeline = truing.load("run").apply(base_pipeline())
    pipeline("a cat", num_inference_steps=1)
    assert (pipeline.trace[0].strengths[0, 0] > 0).tolist() == [True] * 4 + [False] * 12
    with pytest.raises(InputError, match="has a sampler already"):
        truing.repair("async-sampler", "run", scorer=scorer, out="again")
    config = tmp_path / "sd/scheduler/scheduler_config.json"
    config.write_text(config.read_text().replace("0.012", "0.02"))
    with pytest.raises(InputError, match="has changed since"):
        truing.audit("run", scorer=scorer)
    file = tmp_path / "run/sampler/sampler.json"
    file.write_text(file.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(InputError, match=r"sampler\.json has format 2.*Upgrade"):
        truing.load("run")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--height", 64], "--height and --width together"),
        (["--negative-prompt", "blur", "--guidance", 1], "no effect"),
        (["--mask-image", "long.csv"], "long.csv: this is no image"),
        (["--mask-image", "long.csv", "--mask", "fixed"], "one or the other"),
        (["--prompts", "absent.csv"], "absent.csv, line 3: The object 'dog' is not in the prompt"),
        (["--prompts", "long.csv"], "long.csv, line 2: The object 'cat' lies beyond the 48 tokens"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(cli, write, folder, scorer, monkeypatch, flags, message):
    write("absent.csv", "prompt,objects\na cat,cat\na cow,dog\n")
    write("long.csv", f"prompt,objects\n{'and ' * 50}a cat,cat\n")
    monkeypatch.delattr(StoredPipeline, "load")
    code, _, error = cli("repair", "async-sampler", folder(), "--scorer", scorer, "--out", "run", *flags)
    assert code == 2
    assert message in " ".join(error.split())


def test_the_check_needs_an_image_text_model(base_pipeline, saved):
    with pytest.raises(InputError, match="--scorer google/siglip"):
        truing.check("prompt-fidelity", base_pipeline())
    with pytest.raises(InputError, match="is no image-text model"):
        truing.check("prompt-fidelity", base_pipeline(), scorer=saved())


def test_a_folder_that_is_not_whole_or_of_another_kind_is_named(folder, tmp_path):
    shutil.copytree(folder(), "sd")
    weights, index = tmp_path / "sd/unet/diffusion_pytorch_model.safetensors", tmp_path / "sd/model_index.json"
    save_file({name: one for name, one in load_file(weights).items() if name != "conv_in.weight"}, "cut")
    shutil.move("cut", weights)
    with pytest.raises(InputError, match=r"unet\.conv_in\.weight"):
        _ = truing.load("sd").pipeline
    weights.write_bytes(b"cut")
    with pytest.raises(InputError, match="safetensors is damaged"):
        truing.load("sd").fingerprint()
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(InputError, match="sd/unet has no safetensors weights"):
        truing.load("sd").fingerprint()
    for kind, message in (("StableDiffusionImg2ImgPipeline", "draws from text alone"), ("Mine", "does not have")):
        index.write_text(json.dumps({"_class_name": kind}))
        with pytest.raises(InputError, match=f"is a {kind}.*{message}"):
            truing.load("sd")


def test_of_a_hub_pipeline_only_the_files_that_it_uses_are_fetched(folder, tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    hub, cache = shutil.copytree(folder(), tmp_path / "hub"), tmp_path / ("c" * 40)
    unet, vae = (hub / part / "diffusion_pytorch_model.safetensors" for part in ("unet", "vae"))
    for spare in (hub / "whole.safetensors", *(unet.with_suffix(f".{v}.safetensors") for v in ("fp16", "non_ema"))):
        shutil.copy(unet, spare)
    vae.rename(vae.with_suffix(".fp16.safetensors"))

    def snapshot_download(repo, revision, **patterns):
        files = [str(path.relative_to(hub)) for path in hub.rglob("*") if path.is_file()]
        for file in filter_repo_objects(files, **patterns):
            (cache / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(hub / file, cache / file)
        return cache

    monkeypatch.setattr("truing.models.sources.files.snapshot_download", snapshot_download)
    monkeypatch.setattr("truing.models.sources.files.hf_hub_download", lambda repo, file, revision: hub / file)
    subject = truing.load("maker/painter")
    assert list(cache.rglob("*.safetensors")) == []
    assert subject.generate(["a cat"], [0], [None], {"num_inference_steps": 1})[0].pixels.shape == (32, 32, 3)
    fetched = {f"{path.parent.name}{''.join(path.suffixes)}" for path in cache.rglob("*.safetensors")}
    assert fetched == {"unet.safetensors", "text_encoder.safetensors", "vae.fp16.safetensors"}
    assert subject.store.location == f"maker/painter@{cache.name}"
