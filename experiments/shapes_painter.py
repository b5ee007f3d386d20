"""Trains the small text-to-image model of the experiment on asynchronous sampling: python shapes_painter.py FOLDER

It is a real StableDiffusionPipeline whose decoder passes pixels through, so that it draws 16 by 16 pixels directly.
"""

import math
import sys
import time
from pathlib import Path

import diffusers
import numpy as np
import torch
from torch import nn
from transformers import CLIPTextModel

from truing.core import progress
from truing.testing import shapes
from truing.testing.pipelines import clip_tokenizer, text_config
from truing.training.loop import Procedure, Update, train_steps
from truing.training.settings import TrainingConfig

STEPS, BATCH, BLANK, SHADOW = 4000, 32, 0.1, 2
UNSEEN = ("red cross", "blue square")
TAUGHT = [prompt for prompt in shapes.PROMPTS if not any(thing in prompt for thing in UNSEEN)]


def untrained():
    torch.manual_seed(0)
    tokenizer = clip_tokenizer(8)
    unet = diffusers.UNet2DConditionModel(
        sample_size=shapes.SIDE,
        in_channels=3,
        out_channels=3,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=4,
        norm_num_groups=8,
    )
    scheduler = diffusers.DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        steps_offset=1,
        clip_sample=False,
        set_alpha_to_one=False,
    )
    text = CLIPTextModel(text_config(tokenizer))
    return diffusers.StableDiffusionPipeline(
        passing_decoder(), text, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )


@torch.no_grad()
def passing_decoder():
    sizes = {"encoder_block_out_channels": [3], "decoder_block_out_channels": [3]}
    vae = diffusers.AutoencoderTiny(latent_channels=3, num_encoder_blocks=[0], num_decoder_blocks=[0], **sizes)
    # The first layer lifts the values over its ReLU, and the last brings them to between 0 and 1.
    for layer, scale, shift in ((vae.decoder.layers[0], 1, 3), (vae.decoder.layers[-1], 0.5, -1)):
        nn.init.dirac_(layer.weight).mul_(scale)
        layer.bias.fill_(shift)
    return vae


def with_shadows(pixels):
    """So that the background tells of each object's place and shape, as it does in a photograph."""
    is_thing = np.ptp(pixels, axis=-1) > 0.3
    shadow = np.pad(is_thing, (SHADOW, 0))[: shapes.SIDE, : shapes.SIDE] & ~is_thing
    return np.where(shadow[..., None], 0.2 * pixels, pixels)


def denoising_loss(pipeline, step):
    random = np.random.default_rng(step)
    prompts = random.choice(TAUGHT, BATCH).tolist()
    scenes = [with_shadows(shapes.scene(shapes.things_in(prompt), random)) for prompt in prompts]
    clean = torch.tensor(np.stack(scenes))
    clean = 2 * clean.permute(0, 3, 1, 2) - 1
    captions = ["" if random.random() < BLANK else prompt for prompt in prompts]
    tokens = pipeline.tokenizer(captions, padding="max_length", return_tensors="pt").input_ids
    noise, times = torch.randn_like(clean), torch.randint(1000, (BATCH,))
    with torch.autocast("cpu", torch.bfloat16):
        noisy = pipeline.scheduler.add_noise(clean, noise, times)
        predicted = pipeline.unet(noisy, times, pipeline.text_encoder(tokens)[0]).sample
    return nn.functional.mse_loss(predicted.float(), pipeline.scheduler.get_velocity(clean, noise, times))


def main(folder):
    pipeline = untrained()
    pipeline.unet.set_attn_processor(diffusers.models.attention_processor.AttnProcessor())  # Faster to train on a CPU.
    network = nn.ModuleList([pipeline.unet, pipeline.text_encoder])

    def updates(_, step):
        return [Update(lambda: denoising_loss(pipeline, step), lr_scale=min(1, math.sqrt(2.5 * (1 - step / STEPS))))]

    settings = TrainingConfig(steps=STEPS, learning_rate=1e-3, warmup_steps=30)
    with progress.shown():
        losses = train_steps(network, Procedure(updates), settings, checkpoint=folder.with_suffix(".safetensors"))
    pipeline.save_pretrained(folder)
    print(f"Loss {np.mean(losses[-100:]):.4f} after {time.process_time() / 60:.1f} CPU-minutes")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
