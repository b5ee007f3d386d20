"""What asynchronous sampling can run on. Anything else is refused by name, since it would give wrong images quietly."""

from typing import Any

from truing.core.errors import InputError, Problems
from truing.core.wording import listed
from truing.models.pipelines.diffusers_utils import Part
from truing.models.pipelines.settings import ancestry

_PIPELINES = ("StableDiffusionPipeline", "StableDiffusionXLPipeline")
_BLOCKS = ("DownBlock2D", "CrossAttnDownBlock2D", "UpBlock2D", "CrossAttnUpBlock2D")
# The first of each is what diffusers assumes where a configuration does not say.
_UNET: dict[str, tuple[Any, ...]] = {
    "resnet_time_scale_shift": ("default",),
    "time_embedding_act_fn": (None,),
    "time_cond_proj_dim": (None,),
    "class_embed_type": (None,),
    "num_class_embeds": (None,),
    "addition_embed_type": (None, "text_time"),
    "mid_block_type": ("UNetMidBlock2DCrossAttn", None),
    "only_cross_attention": (False,),
    "dual_cross_attention": (False,),
    "downsample_padding": (1,),
}
_SCHEDULER: dict[str, tuple[Any, ...]] = {"prediction_type": ("epsilon", "v_prediction"), "thresholding": (False,)}


def require_support(kind: type, unet: Part | None, scheduler: Part | None, *, for_ddim: str) -> None:
    """`for_ddim` tells the user how to change the scheduler."""
    if not set(_PIPELINES) & set(ancestry(kind)) or not unet or not scheduler:
        raise InputError(f"async-sampler cannot run a {kind.__name__}. Give a {listed(_PIPELINES, ' or a ')}.")
    with Problems() as problems:
        if unet.kind != "UNet2DConditionModel":
            problems.add(f"async-sampler cannot hook a {unet.kind}. Give an uncompiled UNet2DConditionModel.")
        if scheduler.kind != "DDIMScheduler":
            problems.add(f"async-sampler steps as DDIM does, and this pipeline has {scheduler.kind}. {for_ddim}")
        for part, config, allowed in (("UNet", unet.config, _UNET), ("scheduler", scheduler.config, _SCHEDULER)):
            for name, values in allowed.items():
                if (value := config.get(name, values[0])) not in values:
                    wanted = listed([repr(one) for one in values], " or ")
                    problems.add(f"async-sampler cannot run a {part} with {name}={value!r}. It takes {wanted}.")
        for block in (*unet.config.get("down_block_types", ()), *unet.config.get("up_block_types", ())):
            if block not in _BLOCKS:
                problems.add(f"async-sampler cannot run a UNet with a {block}. It takes those of Stable Diffusion.")
