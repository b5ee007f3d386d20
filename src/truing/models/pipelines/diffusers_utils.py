"""Importing diffusers, which is an extra, and looking into its pipelines."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from truing.compat import import_bitsandbytes
from truing.core.extras import require
from truing.models.backends.transformers.logging import quietly


class Part(NamedTuple):
    """A pipeline's UNet, scheduler or the like, as far as it is known without loading it."""

    kind: str
    """The name of its class."""
    config: dict[str, Any]


@contextmanager
def diffusers_quietly() -> Iterator[Any]:
    """Yields the library, with its bars and advice kept out of ours."""
    require("diffusers", "A pipeline")
    import_bitsandbytes()
    with quietly():
        import diffusers

        with quietly(diffusers.logging):
            yield diffusers


def shallow_copy(pipeline: Any, kind: type | None = None, **members: Any) -> Any:
    """A shallow copy that shares the weights, so that changing its other members leaves the given one as it was."""
    other: Any = object.__new__(kind or type(pipeline))
    vars(other).update(vars(pipeline), **members)
    return other


def with_ddim(pipeline: Any) -> Any:
    with diffusers_quietly() as diffusers:
        other, config = shallow_copy(pipeline), pipeline.scheduler.config
        # Only DDIM has these two settings, and its defaults are wrong for latents.
        defaults = {name: config.get(name, False) for name in ("clip_sample", "set_alpha_to_one")}
        other.scheduler = diffusers.DDIMScheduler.from_config(config, **defaults)
    return other


def part_of(pipeline: Any, name: str) -> Part | None:
    part = getattr(pipeline, name, None)
    return None if part is None else Part(type(part).__name__, public_config(part.config))


def arguments_of(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)


def public_config(config: Any) -> dict[str, Any]:
    """Without the library's own notes, such as its version and the path that it was read from."""
    return {key: value for key, value in sorted(config.items()) if not key.startswith("_")}
