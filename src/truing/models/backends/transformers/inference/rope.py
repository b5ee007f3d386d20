"""LongRoPE: rotary scaling that depends on a sequence's length, as Phi's does.

transformers chooses it once for a pass, by the longest row. So short and long sequences must not share one.
"""

from collections.abc import Sequence
from typing import Any


def short_context(network: Any) -> int:
    """The most tokens that are read under the short scaling. Zero for a model that has only one."""
    config = network.config.get_text_config() if hasattr(network, "config") else None
    stated = getattr(config, "rope_parameters", None) or {}
    kinds = (one for one in (stated, *stated.values()) if isinstance(one, dict))  # Each type of layer may have its own.
    return next((one["original_max_position_embeddings"] for one in kinds if one.get("rope_type") == "longrope"), 0)


def by_scaling(network: Any, lengths: Sequence[int]) -> list[list[int]]:
    """The indices of the sequences, in groups that may share a pass."""
    short = short_context(network)
    groups = ([at for at, length in enumerate(lengths) if (length > short) == is_long] for is_long in (False, True))
    return [group for group in groups if group]
