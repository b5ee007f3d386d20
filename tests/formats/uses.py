"""What a user does with each stored folder, in a copy of them all. Each gives a flat list of numbers and texts."""

import numpy as np
import PIL.Image
import torch
from transformers import AutoProcessor

import truing
from truing.testing import tiny_pipeline, tiny_vision_language_model

PAIRS = [("Where does Ada live?", " In Lisbon."), ("A wheel", " runs true.")]
PIXELS = (np.arange(32 * 32 * 3).reshape(32, 32, 3) * 37 % 251).astype(np.uint8)


def save_onlooker():
    """The model that the guard names. Nothing that is recorded depends on its weights."""
    for part in tiny_vision_language_model("llava"):
        part.save_pretrained("onlooker")
    return "onlooker"


def model(folder):
    base, restored = truing.load(folder), truing.load(folder, memories=f"{folder}/memories")
    return [*base.score(PAIRS), *restored.score(PAIRS)]


def memories(folder):
    edited = truing.load(folder)
    return [*edited.describe()["memories"], *edited.score(PAIRS)]


def packed(folder):
    return truing.load(folder).score(PAIRS)


def config(folder):
    report = truing.check("utility", "model", config=f"{folder}/truing.toml", quiet=True)
    quantized = report.finding("utility", "int4")
    return [report.settings["seed"], quantized.metrics["loss"].value, quantized.metrics["loss_rise"].limit.max]


def check_run(folder):
    comparison = truing.compare(folder, folder + "/report.json")
    paired = [one for one in comparison.differences if one.change]
    return [part for one in paired for part in (one.metric, one.reference.value, one.change.n)]


def repair_run(folder):
    junit = truing.render(folder, "junit")
    return [junit.count("<testcase "), junit.count("<failure "), *class_weights(folder)]


def class_weights(folder):
    weights = truing.load(folder)
    shares = np.linspace(0.05, 0.95, 10)
    return [*weights.sample_weight(["ill", "well"]), *weights.predict(np.c_[shares, 1 - shares], ["ill", "well"])]


def table(folder):
    frame = truing.load(folder).frame
    return [*frame, len(frame), frame["x"].mean(), int((frame["outcome"] == "ill").sum())]


def training_rows(folder):
    return [turn.content for row in truing.load(folder).documents for turn in row.messages]


def chains(folder):
    pairs = truing.load(folder).pairs
    return [part for pair in pairs for part in (pair.preference, len(pair.chains), pair.chains[0].score)]


def low_pass(folder):
    filtered, pixels = truing.load(folder), torch.from_numpy(PIXELS).permute(2, 0, 1).float()
    seen = filtered.apply(torch.nn.Identity())(pixels)
    return [*seen[0, 0, :4].tolist(), *filtered.embed_images([PIXELS])[0, :4].tolist()]


def image_guard(folder):
    save_onlooker()
    guard = truing.load(folder)
    parts = [{"type": "image", "image": PIL.Image.fromarray(PIXELS)}, {"type": "text", "text": "What is it?"}]
    processor = AutoProcessor.from_pretrained("onlooker")
    with guard.apply(guard.network, [{"role": "user", "content": parts}]) as safe:
        guard.network(**processor.apply_chat_template(safe, tokenize=True, return_dict=True, return_tensors="pt"))
    seen = [part for turn in safe for part in turn["content"]]
    texts = [part["text"] for part in seen if part["type"] == "text"]
    masked = [float((np.asarray(part["image"]) != PIXELS).mean()) for part in seen if part["type"] == "image"]
    return [*guard.describe()["guard"], *texts, *masked]


def sampler(folder):
    pipeline = truing.load(folder).apply(tiny_pipeline())
    pipeline("a cat", num_inference_steps=2, guidance_scale=1, output_type="latent")
    return pipeline.trace[0].timesteps[:, 0, 2:6].flatten().tolist()


def mixture(folder):
    policy = truing.load(folder)
    actions = [int(member.act(state)) for member in policy.members for state in range(3)]
    return [*policy.stakeholders, *policy.shares.tolist(), *actions]
