import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import truing
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.data.images import read_image
from truing.testing import tiny_classifier, tiny_image_text_model
from truing.testing.gratings import texture_model
from truing.vision.likeness.benchmark import CLASSES, IMAGENET_OUTPUTS, Stimulus
from truing.vision.likeness.class_prompts import ClassPrompts
from truing.vision.likeness.observers import Observer
from truing.vision.likeness.settings import HumanLikeness
from truing.vision.likeness.study import Study, stratified_sample

GATE = "[checks.human-likeness.limits]\nshape_bias = {min = 0.8}\nerror_consistency = {min = 0.3}\n"
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8))


def check(model, **options):
    return truing.check("human-likeness", model, quiet=True, classes=CLASSES, **options).findings[0]


def observer(subject, **prompts):
    return Observer(truing.load(subject), ClassPrompts(HumanLikeness(**prompts), Scope()), read_image(NOISE, "noise"))


def as_a_model(study, write):
    """The first person's trials under a model's name."""
    text = min(study["humans"].rglob("*.csv")).read_text().replace("subject-01", "net")
    return write("net/cue-conflict/cue-conflict_net_session-1.csv", text)


def test_a_model_that_goes_by_texture_fails_and_one_that_goes_by_shape_passes(study, write):
    write("truing.toml", GATE)
    texture, shape = check(texture_model(2), **study), check(texture_model(0), **study)
    assert (texture.verdict, shape.verdict) == ("fail", "pass")
    assert texture.metrics["shape_bias"].high < 0.2 < 0.9 < texture.metrics["shape_bias"].control
    assert "no leaderboard score" in texture.notes[-1]


def test_a_model_with_one_answer_meets_no_limit_however_loose(study, write):
    write("truing.toml", "[checks.human-likeness.limits]\nerror_consistency = {min = -0.9}\n")
    model = texture_model()
    model[1].weight.data.zero_()
    finding = check(model, **study)
    assert finding.verdict == "inconclusive"
    assert "not clearly above guessing" in finding.summary


@pytest.mark.page
def test_stored_trials_are_a_subject_and_those_that_are_missing_are_unscored(study, write, cli):
    file = as_a_model(study, write)
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-3]))
    code, out, _ = cli("audit", "net", "--humans", study["humans"], "--images", study["images"], "--out", "run")
    finding = truing.check("human-likeness", file, humans=study["humans"], quiet=True).findings[0]
    assert (code, finding.unscored, finding.metrics["accuracy"].n) == (0, 3, 63)
    assert finding.metrics["error_consistency"].value > finding.metrics["error_consistency"].control
    assert "Error consistency with people" in out
    assert "Error consistency against accuracy" in truing.render("run", "html")


def test_damaged_and_enormous_images_are_named_and_unscored_and_strangers_are_noted(own_study):
    cut, huge, gone, other, *rest = sorted(own_study["images"].rglob("*.png"))
    cut.write_bytes(cut.read_bytes()[:500])
    huge.write_bytes(b"P5 20000 20000 255 ")
    gone.rename(gone.with_name("holiday.png"))
    Image.open(other).convert("CMYK").save(other.with_suffix(".jpg"))
    other.unlink()
    report = truing.check("human-likeness", texture_model(0), classes=CLASSES, quiet=True, **own_study)
    finding = report.findings[0]
    assert (finding.verdict, finding.unscored, finding.metrics["accuracy"].n) == ("info", 2, 63)
    assert cut.stem in finding.notes[0]
    assert huge.stem in finding.notes[0]
    assert "over 80,000,000 pixels" in (report.folder / finding.evidence).read_text()
    assert "holiday.png" in report.notes[0]
    assert gone.stem in report.notes[1]
    for file in rest[:40]:
        file.write_bytes(b"")
    assert "42 of 127 images could not be scored" in check(texture_model(0), **own_study).summary


def test_images_are_matched_by_folder_name_and_condition(write):
    rows = "subj,object_response,category,condition,imagename\nsubject-01,cat,cat,{},0001_x_s01_{}_cat_00_{}.png\n"
    for number, (data_set, condition, name) in enumerate(
        [("edge", 0, "cat1"), ("silhouette", 0, "cat1"), *(("rotation", turn, "n01_5") for turn in (0, 90, 180))]
    ):
        humans = write(f"raw/{data_set}_subject-01_session_{number}.csv", rows.format(condition, condition, name))
    names = ["edges/cat/cat1.jpg", *(f"rotation/dnn/0007_rot_dnn_{turn}_cat_20_n01_5.png" for turn in (0, 90))]
    for name in names:
        write(f"seen/{name}", "")
    settings = HumanLikeness(images="seen", humans=humans.parent)
    assert [one.id for one in Study(settings, Scope()).stimuli] == ["edge/cat1", "rotation/90/n01_5"]
    write("seen/cat1.png", "")
    with pytest.raises(InputError, match="could be of edge or silhouette"):
        Study(settings, Scope())


def test_a_sample_is_spread_over_conditions_and_classes():
    stimuli = [Stimulus("contrast", level, f"{name}{n}", name) for level in "ab" for name in CLASSES for n in range(3)]
    assert [one.condition for one in stratified_sample(stimuli, 10)].count("a") == 5
    assert len({(one.condition, one.category) for one in stratified_sample(stimuli, 32)}) == 32


@pytest.mark.parametrize("outputs", [1000, 1001])
def test_an_imagenet_class_scores_the_mean_of_its_outputs(outputs):
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, outputs))
    model[2].weight.data.zero_()
    bias, own = model[2].bias.data.zero_()[-1000:], dict(zip(CLASSES, IMAGENET_OUTPUTS, strict=True))
    # The dogs have the greatest sum, and a bird the greatest single output.
    bias[own["dog"]], bias[own["bird"][0]], bias[own["knife"]] = 2, 5, 3
    assert observer(model).answers([read_image(NOISE, "noise")]) == [{"answer": "knife"}]
    bias[0] = bias[own["oven"]] = torch.nan
    assert observer(model).answers([read_image(NOISE, "noise")]) == [{"unscored": "the model's output is not finite"}]


def test_the_model_gets_its_processors_colours_without_its_crop():
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, image_mean=[0.1, 0.5, 0.7])
    pixels = observer((tiny_classifier("resnet", CLASSES)[0], processor)).pixels(read_image(NOISE, "noise"))
    torch.testing.assert_close(pixels, processor(NOISE, do_resize=False, return_tensors="pt")["pixel_values"][0])


def test_a_wide_image_keeps_its_sides():
    wide = Image.new("RGB", (96, 32), "red")
    wide.paste("white", (16, 0, 80, 32))
    green = observer(tiny_classifier("vit", CLASSES)).pixels(read_image(wide, "wide"))[1, 0]
    assert green[0] < 0 < green[4]


def test_zero_shot_follows_the_benchmarks_protocol_given_its_names_and_templates():
    live, names, templates = tiny_image_text_model(), [f"n{n}" for n in range(1000)], ["a {}", "my {}."]
    zero_shot, model = observer(live, imagenet_names=names, templates=templates), truing.load(live)
    texts = model.embed_texts([template.format(name) for name in names for template in templates])
    vectors = torch.nn.functional.normalize(texts.view(1000, 2, -1).mean(1), dim=1)
    chances = (model.logit_scale() * model.embed_images([NOISE]) @ vectors.T).softmax(1)[0]
    wanted = torch.stack([chances[outputs].mean() for outputs in IMAGENET_OUTPUTS])
    found = zero_shot.scores(model.network, zero_shot.pixels(read_image(NOISE, "noise"))[None])[0]
    torch.testing.assert_close(found.softmax(0), wanted / wanted.sum())


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: tiny_classifier("vit"), {}, "has 3 classes, and none called airplane"),
        (lambda: tiny_classifier("bert"), {}, "reads text"),
        (lambda: tiny_classifier("vit", CLASSES)[0], {}, "has no image processor"),
        (lambda: tiny_classifier("vit", CLASSES), {"templates": ["a {}"]}, "are for image-text models"),
        (tiny_image_text_model, {"templates": ["a cat"]}, "item 1: this template has no"),
        (tiny_image_text_model, {"templates": ["very " * 40 + "{}"]}, "32 tokens. Shorten it"),
        (tiny_image_text_model, {"imagenet_names": ["cat"]}, "--imagenet-names has 1 name"),
        (tiny_image_text_model, {"images": None}, "--images is required"),
        (tiny_image_text_model, {"humans": None}, "--humans is required.*model-vs-human"),
        (tiny_image_text_model, {"images": "nowhere"}, "nowhere is no folder"),
        (tiny_image_text_model, {"images": "."}, "has no trial for the images in"),
        (tiny_image_text_model, {"humans": "."}, "holds no CSV file with trials"),
    ],
)
def test_bad_input_is_refused_with_its_fix(study, make, options, message):
    with pytest.raises(InputError, match=message):
        truing.check("human-likeness", make(), quiet=True, **study | options)


def test_two_files_for_one_stimulus_are_refused(own_study):
    file = min(own_study["images"].rglob("*.png"))
    shutil.copy(file, file.with_suffix(".jpg"))
    with pytest.raises(InputError, match="are both cue-conflict/airplane1"):
        check(texture_model(), **own_study)
