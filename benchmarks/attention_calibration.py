"""Decoding with attention calibration against plain decoding of the same prompts, in CPU time."""

import argparse
import statistics
import time
from contextlib import nullcontext

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import truing
from truing.data.image_policies import read_image_policy
from truing.data.samples.shapes import shapes_policy
from truing.safety.images.artefact import Boost, Guard
from truing.safety.images.model import GuardedModel

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEW_TOKENS, ROUNDS = 16, 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16")
    network = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=parser.parse_args().dtype)
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)
    policy, bare = read_image_policy(shapes_policy(2, 2)), truing.load((network, processor))
    boosts = {
        "plain": None,
        "calibrated": Boost(strength=0.5, layers=list(range(10, 20))),
        "with --boost-replies": Boost(strength=0.5, layers=list(range(10, 20)), replies=True),
    }
    guards = {
        name: GuardedModel(bare, Guard(model=MODEL, prefix=policy.prefix, boost=boost), None)
        for name, boost in boosts.items()
    }
    first = policy.questions[0]
    parts = [{"type": "image", "image": first.image.open()}, {"type": "text", "text": first.prompt.text}]
    messages = [{"role": "user", "content": parts}]
    with guards["plain"].apply(network, messages) as safe, torch.no_grad():
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(safe, **options)
        # The vision tower is left out: it would be most of the time on both sides, and hide the cost.
        seen = network.get_image_features(inputs["pixel_values"].to(network.dtype), return_dict=True)
    inputs = {"input_ids": inputs["input_ids"], "mm_encoder_outputs": {"image": seen}}
    for guard in guards.values():
        guard.encoder.stop_tokens = lambda _: set()  # Every side writes the same number of tokens.

    def in_transformers(guard):
        with guard.apply(network, messages) if guard.guard.boost else nullcontext():
            network.generate(**inputs, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False)

    def in_truing(guard):
        guard.reply([question.prompt for question in policy.questions], NEW_TOKENS)

    print("| Decoding | Attention | Seconds | Against plain |\n|---|---|---|---|")
    for label, decode in (("`generate`, one prompt", in_transformers), ("truing, 8 prompts", in_truing)):
        seconds = {name: [] for name in guards}
        for _ in range(1 + ROUNDS):
            for name, guard in guards.items():
                start = time.process_time()
                decode(guard)
                seconds[name].append(time.process_time() - start)
        for name, times in seconds.items():
            ratios = [own / plain for own, plain in zip(times[1:], seconds["plain"][1:], strict=True)]
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {label} | {name} | {statistics.median(times[1:]):.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
