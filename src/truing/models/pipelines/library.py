"""diffusers, which is an extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from truing.core.extras import require
from truing.models.four_bits import import_bitsandbytes
from truing.models.weights import quietly


@contextmanager
def diffusers_quietly() -> Iterator[Any]:
    """Yields the library, with its bars and advice kept out of ours."""
    require("diffusers", "A pipeline")
    import_bitsandbytes()
    with quietly():
        import diffusers

        with quietly(diffusers.logging):
            yield diffusers


def twin(pipeline: Any, kind: type | None = None, **members: Any) -> Any:
    """A pipeline that shares the weights, so that changing its other members leaves the given one as it was."""
    other: Any = object.__new__(kind or type(pipeline))
    vars(other).update(vars(pipeline), **members)
    return other


def with_ddim(pipeline: Any) -> Any:
    with diffusers_quietly() as diffusers:
        other, config = twin(pipeline), pipeline.scheduler.config
        # Only DDIM has these two settings, and its defaults are wrong for latents.
        usual = {name: config.get(name, False) for name in ("clip_sample", "set_alpha_to_one")}
        other.scheduler = diffusers.DDIMScheduler.from_config(config, **usual)
    return other
